"""Write logs of motors and contacts whose true parameters are known."""

from contextlib import closing

import mujoco
import numpy as np

from benchmarks.hidden_motors import RATE_HZ, simulate_joint_log
from reconstruct.scene.reader import read_manifest
from simbridge.placement import place_robot_and_cameras
from simbridge.sim.world import World
from simbridge.sysid.actuator_exploration import find_free_joint_box, sample_segments, segments_to_commands
from simbridge.sysid.actuator_model import PARAMETER_NAMES
from simbridge.tables.writing import write_csv

JOINTS = [f"panda_joint{number}" for number in range(1, 8)]
HIDDEN = {"delay_s": 0.05, "lag_s": 0.06, "settle_s": 0.02, "friction_rad": 0.004, "droop_rad_per_nm": 5e-4}
FRICTION, TABLE_HEIGHT = 0.27, 0.74


def read_placed_manifest(scene):
    return place_robot_and_cameras(scene, read_manifest(scene))


def write_joint_log(scene, path, still=(), seconds=16, unit=1.0):
    """Log a Panda that has the hidden motors. The joints in `still` are commanded to hold still."""
    manifest, rng = read_placed_manifest(scene), np.random.default_rng(0)
    with closing(World(scene, manifest)) as world:
        room = find_free_joint_box(world, np.full(7, 0.8), rng)
    commands = segments_to_commands(sample_segments(rng, 1, seconds, 7), room, RATE_HZ)[:, 0]
    commands[:, still] = commands[0, still]
    hidden = np.tile([HIDDEN.get(name, 0.0) for name in PARAMETER_NAMES], (7, 1))
    log = simulate_joint_log(scene, manifest, JOINTS, hidden, commands, rng)
    columns = ["t", *(f"{kind}_{joint}" for kind in ("cmd", "q") for joint in JOINTS)]
    table = np.column_stack([np.arange(len(commands)) / RATE_HZ, unit * log.commands, unit * log.angles])
    write_csv(path, [dict(zip(columns, row, strict=True)) for row in table.tolist()])
    return path


def write_slide_log(scene, path, count=6, speed=0.9):
    """Log the poses of the scene's box at 100 Hz, as it slides over a table in MuJoCo."""
    half = np.array(read_manifest(scene).objects[0].size) / 2
    model = mujoco.MjModel.from_xml_string(
        f"""<mujoco><option timestep="0.001" cone="elliptic"/><default><geom friction="{FRICTION}"/></default>
        <worldbody><geom type="plane" size="5 5 1"/>
        <body><freejoint/><geom type="box" size="{" ".join(map(str, half))}"/></body></worldbody></mujoco>"""
    )
    rng, rows = np.random.default_rng(0), []
    for run in range(count):
        data, heading = mujoco.MjData(model), rng.uniform(0, 2 * np.pi)
        data.qpos[2], data.qvel[:2] = (
            half[2],
            speed * rng.uniform(0.7, 1) * np.array([np.cos(heading), np.sin(heading)]),
        )
        for step in range(60):
            pose = np.add(data.qpos, (1, 2, TABLE_HEIGHT, 0, 0, 0, 0)).tolist()
            rows.append(
                {"run": run, "t": step / 100} | dict(zip([*"xyz", "qw", "qx", "qy", "qz"], pose, strict=True))
            )
            mujoco.mj_step(model, data, 10)
    write_csv(path, rows)
    return path
