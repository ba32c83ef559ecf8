"""Motors and contacts fitted to real logs, and proposed motions against random ones on hidden motors."""

import gzip
import json
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh
from scipy.signal import lfilter
from scipy.spatial.transform import Rotation

from benchmarks.learning import BOX, so101_description, table_scene
from benchmarks.product import simbridge
from benchmarks.timing import Rows
from reconstruct.physics.settling import GRAVITY
from reconstruct.scene.manifest import Manifest, Motors, Physical, SceneObject
from reconstruct.scene.reader import read_manifest
from simbridge.calibration import contact_exploration as planning
from simbridge.calibration.actuators import fit_motors
from simbridge.calibration.checking import opened
from simbridge.calibration.contact import Table, fit_contact
from simbridge.calibration.estimates import Estimate
from simbridge.calibration.exploration import Room, commands_of, find_room, propose, random_legs
from simbridge.calibration.joint_logs import JointLog
from simbridge.calibration.motion_logs import Run, from_poses
from simbridge.calibration.responses import DELAY, LIMITS, NAMES, typical
from simbridge.calibration.rig import Rig
from simbridge.gap.ranges import support_under
from simbridge.physics.world import World, substeps_at

HELD_LOGS, FIRST_HELD_TOSS = ("pick_place", "random_waypoints"), 100
CUBE_M, CUBE_KG, CUBE_KG_M2 = 0.1048, 0.37, 0.00081

SEEDS, SECONDS, RATE, SPEED = range(10), 12.0, 50.0, 0.4
ENCODER_NOISE = 0.001

RUNS, TRACKER_RATE = 8, 120
HIDDEN_CONTACT = (0.15, 0.05), (0.6, 0.6)  # The least and the most friction and restitution.
PATCHINESS = 0.05  # The deviation of both from run to run, as a share.
TRACKER_NOISE_M, TRACKER_NOISE_RAD, TILT = 0.0002, 0.002, 0.02  # The last is of a dropped object.

MOTOR_STUDIES, CONTACT_STUDIES, STUDY_SECONDS = range(30), range(100), 16.0
WANDER, WANDER_SECONDS = 0.001, 0.1
Finding = tuple[str, Estimate, float]  # A value's name, its estimate and the truth.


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
        hidden, sizes, counted = hidden_motors(rig, room, rng)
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


def hidden_motors(
    rig: Rig, room: Room, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(joints, values): as drawn, their typical sizes, and which of them count."""
    loads = np.abs(rig.loads(rng.uniform(room.low, room.high, (50, len(room.first))))).max(0)
    sizes = typical(loads)
    # What is per newton metre means nothing in a joint that bears no load.
    counted = np.array([(loads > 0.02 * loads.max()) | ("per_nm" not in name) for name in NAMES]).T
    counted[:, LIMITS] = False
    hidden = sizes * rng.uniform(0.1, 1.3, sizes.shape)
    hidden[:, 0], hidden[:, LIMITS] = hidden[0, 0], 0
    return hidden, sizes, counted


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


def contact_exploration(data: Path, out: Path) -> Rows:
    """Random runs are drawn from the same slides and drops as the proposed ones are chosen from."""
    yield ["Seed", "Error of the values: proposed", "Random"]
    scene, manifest = opened(table_scene(out, 0))
    errors = []
    for seed in SEEDS:
        errors.append(contact_errors_after_each(scene, manifest, _box(manifest), seed))
        yield [str(seed), *(f"{error:.3f}" for error in errors[-1])]
    yield ["Mean", *(f"{error:.3f}" for error in np.mean(errors, axis=0))]


def contact_errors_after_each(
    scene: Path, manifest: Manifest, entry: SceneObject, seed: int, runs: int = RUNS
) -> list[float]:
    """The RMS error of friction and restitution, in their typical sizes. An open one stays as it was."""
    rng, (possible, offered) = np.random.default_rng([seed, 3]), _offered(scene, manifest, entry)
    hidden, errors = rng.uniform(*HIDDEN_CONTACT), []
    for plan in (planning.choose(offered, possible, runs), planning.at_random(offered, runs, rng)):
        fit = contact_fitted(scene, manifest, entry, hidden, plan, rng)
        found = [
            getattr(entry, name).value * getattr(support_under(manifest, entry), name).value
            if estimate.uncertainty is None
            else estimate.value
            for name, estimate in fit.items()
        ]
        errors.append(float(np.sqrt(np.mean(((found - hidden) / planning.SIZES) ** 2))))
    return errors


def contact_fitted(
    scene: Path,
    manifest: Manifest,
    entry: SceneObject,
    hidden: np.ndarray,
    plan: Sequence[planning.Experiment],
    rng: np.random.Generator,
) -> dict[str, Estimate]:
    """From the noisy poses alone of a simulated object whose friction and restitution are `hidden`."""
    center, stored = np.array(entry.center_of_mass.value), np.array(entry.scene_from_object)[:3, :3]
    runs, still = [], np.zeros(3)
    resting = Run(np.zeros(1), (stored @ center)[None], stored[None], still, still, still)
    with closing(Table(scene, manifest, entry, support_under(manifest, entry), center, [resting])) as table:
        for each in plan:
            table.use(*hidden * rng.normal(1, PATCHINESS, 2))
            turn = Rotation.from_rotvec(rng.normal(0, TILT * bool(each.height), 3)).as_matrix()
            velocity = each.speed * np.array([np.cos(each.heading), np.sin(each.heading), 0])
            first = Run(
                resting.times,
                np.add(resting.positions, (0, 0, each.height)),
                (turn @ stored)[None],
                velocity,
                still,
                still,
            )
            seconds = 0.1 + each.speed / (hidden[0] * GRAVITY) + 4 * np.sqrt(2 * each.height / GRAVITY)
            times = np.arange(0, seconds, 1 / TRACKER_RATE)
            positions, rotations = table.follow(first, times)
            wobble = Rotation.from_rotvec(rng.normal(0, TRACKER_NOISE_RAD, positions.shape))
            positions += rng.normal(0, TRACKER_NOISE_M, positions.shape)
            runs.append(from_poses(times, positions, wobble * Rotation.from_matrix(rotations)))
        return vars(fit_contact(table, runs))


def identified_coverage(data: Path, out: Path) -> Rows:
    """How often the 95% intervals hold the hidden values. Each study draws those, and the noise, anew."""
    yield ["Value", "Noise", "Studies", "Determined", "Covered", "Median half-width"]
    scene, manifest = opened(table_scene(out, 0))
    for noise, wander in (("Encoders", 0.0), ("Encoders, and a slow error", WANDER)):
        found = [row for seed in MOTOR_STUDIES for row in motor_study(scene, manifest, seed, wander)]
        yield from _covered(found, noise, len(MOTOR_STUDIES))
    found = [row for seed in CONTACT_STUDIES for row in contact_study(scene, manifest, seed)]
    yield from _covered(found, "Tracker, and a patchy surface", len(CONTACT_STUDIES))


def motor_study(scene: Path, manifest: Manifest, seed: int, wander: float) -> list[Finding]:
    """A random motion. `wander` is the deviation of an error that lasts, as what a model lacks does."""
    assert manifest.robot is not None
    rng = np.random.default_rng([seed, 2])
    with closing(Rig(scene, manifest)) as rig, closing(World(scene, manifest, manifest.robot)) as world:
        room, names = find_room(world, SPEED * rig.fastest, rng), rig.kinematics.names
        hidden, _, counted = hidden_motors(rig, room, rng)
        ticks = RATE * substeps_at(RATE)  # The simulated robot's delay is a whole number of these.
        hidden[:, DELAY], counted[1:, DELAY] = round(hidden[0, DELAY] * ticks) / ticks, False
        commands = commands_of(random_legs(rng, 1, STUDY_SECONDS, len(names)), room, RATE)[:, 0]
        log, kept = (
            logged(scene, manifest, names, hidden, commands, rng),
            np.exp(-1 / (RATE * WANDER_SECONDS)),
        )
        slow = lfilter([np.sqrt(1 - kept**2)], [1, -kept], rng.normal(0, wander, commands.shape), axis=0)
        fit = fit_motors(rig, [replace(log, angles=log.angles + slow)])
    found = [[fit.delay, *fit.joints[name].values()] for name in names]
    return [(NAMES[column], found[row][column], hidden[row, column]) for row, column in np.argwhere(counted)]


def contact_study(scene: Path, manifest: Manifest, seed: int) -> list[Finding]:
    """The proposed runs, of each object in turn."""
    rng, entry = np.random.default_rng([seed, 4]), manifest.objects[seed % len(manifest.objects)]
    (possible, offered), hidden = _offered(scene, manifest, entry), rng.uniform(*HIDDEN_CONTACT)
    fit = contact_fitted(scene, manifest, entry, hidden, planning.choose(offered, possible, RUNS), rng)
    return list(zip(fit, fit.values(), hidden, strict=True))


def _covered(found: Sequence[Finding], noise: str, studies: int) -> Rows:
    names = list(dict.fromkeys(name for name, _, _ in found))
    for label, wanted in [*((f"`{name}`", [name]) for name in names), ("All of these", names)]:
        own = [(abs(each.value - truth), each.uncertainty) for name, each, truth in found if name in wanted]
        misses, widths = np.array([pair for pair in own if pair[1] is not None]).T
        width = f"{np.median(widths):.2g}" if len(wanted) == 1 else ""
        yield [
            label,
            noise,
            str(studies),
            f"{len(widths)}/{len(own)}",
            f"{np.mean(misses <= widths):.1%}",
            width,
        ]


def _offered(
    scene: Path, manifest: Manifest, entry: SceneObject
) -> tuple[np.ndarray, list[planning.Experiment]]:
    assert manifest.robot is not None
    with closing(World(scene, manifest, manifest.robot)) as world:
        possible = planning.possible_values(world, entry)
        return possible, planning.candidates(world, entry, possible[0, 0], SPEED)


def _box(manifest: Manifest) -> SceneObject:
    return next(entry for entry in manifest.objects if entry.name == BOX[-1])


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
