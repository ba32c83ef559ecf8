"""Proposed motions against random ones, on a simulated robot whose motors are hidden."""

from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.learning import table_scene
from benchmarks.timing import Rows
from reconstruct.scene.manifest import Manifest, Motors, PhysicalValue
from reconstruct.scene.reader import read_manifest
from simbridge.sim.world import World
from simbridge.sysid.actuator_exploration import (
    JointBox,
    design_excitation,
    find_free_joint_box,
    sample_segments,
    segments_to_commands,
)
from simbridge.sysid.actuator_fit import fit_motors
from simbridge.sysid.actuator_model import (
    LIMIT_INDICES,
    PARAMETER_NAMES,
    RobotTestbed,
    compute_parameter_scales,
)
from simbridge.sysid.logs import JointLog

SEEDS, SECONDS, RATE, SPEED = range(10), 12.0, 50.0, 0.4
ENCODER_NOISE = 0.001


def exploration(data: Path, out: Path) -> Rows:
    """Both kinds of motion have the same length, room and speed limits, and the same hidden Panda."""
    yield ["Seed", "Error of the values: proposed", "Random"]
    scene = table_scene(out, 0)
    errors = []
    for seed in SEEDS:
        errors.append(errors_after_each(scene, read_manifest(scene), seed))
        yield [str(seed), *(f"{error:.3f}" for error in errors[-1])]
    yield ["Mean", *(f"{error:.3f}" for error in np.mean(errors, axis=0))]


def errors_after_each(scene: Path, manifest: Manifest, seed: int) -> list[float]:
    """The RMS error of the fitted values, in their typical sizes, after a proposed and a random motion."""
    rng = np.random.default_rng([seed, 1])
    with closing(RobotTestbed(scene, manifest)) as rig, closing(World(scene, manifest)) as world:
        room, names = (
            find_free_joint_box(world, SPEED * rig.max_speeds, np.random.default_rng(seed)),
            rig.kinematics.names,
        )
        hidden, sizes, counted = hidden_motors(rig, room, rng)
        motions = (
            design_excitation(scene, manifest, SECONDS, RATE, SPEED, seed).commands,
            segments_to_commands(sample_segments(rng, 1, SECONDS, len(names)), room, RATE)[:, 0],
        )
        errors = []
        for commands in motions:
            fit = fit_motors(rig, [logged(scene, manifest, names, hidden, commands, rng)])
            found = [[fit.delay.value, *(each.value for each in fit.joints[name].values())] for name in names]
            errors.append(float(np.sqrt(np.mean(((found - hidden) / sizes)[counted] ** 2))))
    return errors


def hidden_motors(
    rig: RobotTestbed, room: JointBox, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(joints, values): as drawn, their typical sizes, and which of them count."""
    loads = np.abs(rig.compute_gravity_torques(rng.uniform(room.low, room.high, (50, len(room.home))))).max(0)
    sizes = compute_parameter_scales(loads)
    # What is per newton metre means nothing in a joint that bears no load.
    counted = np.array([(loads > 0.02 * loads.max()) | ("per_nm" not in name) for name in PARAMETER_NAMES]).T
    counted[:, LIMIT_INDICES] = False
    hidden = sizes * rng.uniform(0.1, 1.3, sizes.shape)
    hidden[:, 0], hidden[:, LIMIT_INDICES] = hidden[0, 0], 0
    return hidden, sizes, counted


def logged(
    scene: Path,
    manifest: Manifest,
    joints: list[str],
    hidden: np.ndarray,
    commands: np.ndarray,
    rng: np.random.Generator,
    noise: float = ENCODER_NOISE,
) -> JointLog:
    """What a simulated robot with these `hidden` values, (joints, values), and noisy encoders would log."""
    values = [
        dict(zip(PARAMETER_NAMES, (PhysicalValue[float](value=v) for v in row), strict=True))
        for row in hidden.tolist()
    ]
    delay, *_ = [own.pop("delay_s") for own in values]
    motors = Motors(delay_s=delay, joints=dict(zip(joints, values, strict=True)))
    real = manifest.model_copy(
        update={"robot": manifest.require_robot().model_copy(update={"motors": motors})}
    )
    all_joints = np.ones(len(joints), bool)
    with closing(RobotTestbed(scene, real)) as rig:
        angles = rig.replay(JointLog(RATE, commands, commands, all_joints))
    return JointLog(RATE, commands, angles + rng.normal(0, noise, angles.shape), all_joints)
