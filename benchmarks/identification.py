"""Motors and contacts fitted to real logs, and proposed motions against random ones on hidden motors."""

import gzip
import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.learning import so101_description, table_scene
from benchmarks.product import simbridge
from benchmarks.timing import Rows
from reconstruct.scene.manifest import Manifest, Motors, Physical
from reconstruct.scene.reader import read_manifest
from simbridge.calibration.actuators import fit_motors
from simbridge.calibration.exploration import commands_of, find_room, propose, random_legs
from simbridge.calibration.joint_logs import JointLog
from simbridge.calibration.responses import LIMITS, NAMES, typical
from simbridge.calibration.rig import Rig
from simbridge.physics.world import World

HELD_LOGS, FIRST_HELD_TOSS = ("pick_place", "random_waypoints"), 100
CUBE_M, CUBE_KG, CUBE_KG_M2 = 0.1048, 0.37, 0.00081

SEEDS, SECONDS, RATE, SPEED = range(10), 12.0, 50.0, 0.4
ENCODER_NOISE = 0.001


def real_logs(data: Path, out: Path) -> Rows:
    yield ["Logs", "Held-out error", "Before", "After", "Time"]
    scene = _with_arm_and_cube(data, out)
    logs = sorted((data / "logs" / "so101").glob("*.csv.gz"))
    words = [w for log in logs for w in ["--hold-out"] * (log.name.partition(".")[0] in HELD_LOGS) + [log]]
    run = simbridge("calibrate", "actuators", scene, *words, "--json")
    (out / "actuators.json").write_text(run.stdout)
    errors = json.loads(run.stdout)["held_out_error_rad"].values()
    yield ["SO-101", "Joints, RMS", *(f"{error:.4f} rad" for error in errors), f"{run.seconds:.0f} s"]
    header, *lines = (
        gzip.decompress((data / "logs/cube_tosses/tosses.csv.gz").read_bytes()).decode().splitlines()
    )
    for name, held in (("fitted", False), ("held", True)):
        own = [line for line in lines if (int(line.partition(",")[0]) >= FIRST_HELD_TOSS) == held]
        (out / f"tosses-{name}.csv").write_text("\n".join([header, *own]))
    files = out / "tosses-fitted.csv", "--hold-out", out / "tosses-held.csv"
    run = simbridge("calibrate", "contact", scene, *files, "--json")
    misses = json.loads(run.stdout)["held_out_miss_m"].values()
    yield [
        "Cube",
        "Last position, median",
        *(f"{1000 * miss:.1f} mm" for miss in misses),
        f"{run.seconds:.0f} s",
    ]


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
    assert manifest.robot is not None
    rng = np.random.default_rng([seed, 1])
    with closing(Rig(scene, manifest)) as rig, closing(World(scene, manifest, manifest.robot)) as world:
        room, names = find_room(world, SPEED * rig.fastest, np.random.default_rng(seed)), rig.kinematics.names
        loads = np.abs(rig.loads(rng.uniform(room.low, room.high, (50, len(names))))).max(0)
        sizes = typical(loads)
        # What is per newton metre means nothing in a joint that bears no load.
        counted = np.array([(loads > 0.02 * loads.max()) | ("per_nm" not in name) for name in NAMES]).T
        counted[:, LIMITS] = False
        hidden = sizes * rng.uniform(0.1, 1.3, sizes.shape)
        hidden[:, 0], hidden[:, LIMITS] = hidden[0, 0], 0
        motions = (
            propose(scene, manifest, SECONDS, RATE, SPEED, seed).commands,
            commands_of(random_legs(rng, 1, SECONDS, len(names)), room, RATE)[:, 0],
        )
        errors = []
        for commands in motions:
            fit = fit_motors(rig, [logged(scene, manifest, names, hidden, commands, rng)])
            found = [[fit.delay.value, *(each.value for each in fit.joints[name].values())] for name in names]
            errors.append(float(np.sqrt(np.mean(((found - hidden) / sizes)[counted] ** 2))))
    return errors


def logged(
    scene: Path,
    manifest: Manifest,
    joints: list[str],
    hidden: np.ndarray,
    commands: np.ndarray,
    rng: np.random.Generator,
) -> JointLog:
    """What a simulated robot with these `hidden` values, (joints, values), and noisy encoders would log."""
    assert manifest.robot is not None
    values = [
        dict(zip(NAMES, (Physical[float](value=v) for v in row), strict=True)) for row in hidden.tolist()
    ]
    delay, *_ = [own.pop("delay_s") for own in values]
    motors = Motors(delay_s=delay, joints=dict(zip(joints, values, strict=True)))
    real = manifest.model_copy(update={"robot": manifest.robot.model_copy(update={"motors": motors})})
    all_joints = np.ones(len(joints), bool)
    with closing(Rig(scene, real)) as rig:
        angles = rig.replay(JointLog(RATE, commands, commands, all_joints))
    return JointLog(RATE, commands, angles + rng.normal(0, ENCODER_NOISE, angles.shape), all_joints)


def _with_arm_and_cube(data: Path, out: Path) -> Path:
    """A generated table, cleared, with the SO-101 and the cube of the tosses, whose inertia was published."""
    scene, folder = out / "logged-table", out / "generated"
    shutil.rmtree(scene, ignore_errors=True)
    shutil.copytree(table_scene(out, 0), scene)
    trimesh.creation.box([CUBE_M] * 3).export(folder / "tossed.obj")
    edits = "".join(f"[objects.{entry.name}]\ndrop = true\n" for entry in read_manifest(scene).objects)
    edits += f'[[add]]\nname = "cube"\nmesh = "tossed.obj"\nposition = [0, 0]\nmass = {CUBE_KG}\n'
    (folder / "tossed.toml").write_text(edits + so101_description(data, folder))
    simbridge("edit", scene, folder / "tossed.toml")
    stored = json.loads((scene / "scene.json").read_text())
    stored["objects"][0]["inertia"] = {"value": (CUBE_KG_M2 * np.eye(3)).tolist(), "source": "measured"}
    (scene / "scene.json").write_text(json.dumps(stored))
    return scene
