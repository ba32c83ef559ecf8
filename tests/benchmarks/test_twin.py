from contextlib import closing
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from benchmarks.product import RefusalError, run_simbridge
from benchmarks.success_rates import read_rows
from benchmarks.twin import recordings
from benchmarks.twin.analysis import compare_sides
from benchmarks.twin.preparation import Step, apply_steps
from benchmarks.twin.protocol import BLIND, CAMERA_POLICIES, REHEARSAL, SCRIPTED_POLICIES
from benchmarks.twin.stand_in import MAX_OPENING_M, StandIn
from benchmarks.twin.study import register_run, run_trials
from benchmarks.twin.workspace import TARGET, sample_workspace
from reconstruct.core.transforms import invert, make_pose, transform_points
from simbridge.core.poses import make_downward_pose
from simbridge.robots.model import PANDA

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def worlds():
    with (
        closing(StandIn(sample_workspace(REHEARSAL.seed))) as rehearsal,
        closing(StandIn(sample_workspace(BLIND.seed))) as blind,
    ):
        yield {"rehearsal": rehearsal, "blind": blind}


@pytest.mark.parametrize("name", ["rehearsal", "blind"])
def test_a_workspace_is_cluttered_and_at_rest_in_every_recorded_posture(worlds, name):
    world = worlds[name]
    items = world.workspace.items
    gaps = [one.footprint.distance(other.footprint) for one, other in combinations(items.values(), 2)]
    assert len(items) >= 6
    assert sum(gap < 0.001 for gap in gaps) == 2
    retracted = recordings.make_retracted_posture(world.workspace)
    for posture in (*recordings.POSTURES, recordings.LOOKING_DOWN_POSTURE, retracted):
        world.reset(posture)
        world.command(posture, MAX_OPENING_M, 0.5)
        assert np.allclose(world.angles(), posture, atol=0.005)
        for key, item in items.items():
            assert np.allclose(world.pose_of(key), item.pose, atol=0.001), key


@pytest.mark.parametrize("name", ["rehearsal", "blind"])
def test_the_target_is_in_reach_and_in_view_of_both_cameras(worlds, name):
    world = worlds[name]
    workspace = world.workspace
    target = workspace.items[TARGET]
    top = transform_points(target.pose, target.size * (0, 0, 1))
    grasp = make_downward_pose(transform_points(invert(workspace.table_from_base), top), 0)
    assert world.kinematics.inverse(grasp, world.kinematics.rest)[1]
    world.reset(recordings.LOOKING_DOWN_POSTURE)
    for camera, mount in (("fixed", np.eye(4)), ("wrist", world.pose_of(PANDA.tool_link))):
        point = transform_points(invert(mount @ workspace.cameras[camera].mount_from_camera), top)
        x, y, z = world.make_intrinsics(camera, 64) @ point
        assert z > 0 and 0 < x / z < 64 and 0 < y / z < 48, camera


def test_a_target_counts_as_lifted_only_in_the_fingers(worlds):
    world = worlds["rehearsal"]
    world.reset(world.kinematics.rest, make_pose(translation=(0.3, 0, 0.5)))
    assert world.pose_of(TARGET)[2, 3] > 0.1
    assert not world.is_target_lifted()


def test_trials_lift_the_target_and_a_resumed_run_repeats_none(worlds, tmp_path):
    world = worlds["rehearsal"]
    place = invert(world.workspace.table_from_base) @ world.workspace.items[TARGET].pose
    start = {"task": "lift", "instruction": "pick up box", "seed": 5, "episode": 0, "target_yaw_rad": 0.3}
    start |= {"joints_rad": str(list(PANDA.rest_joints)), "target_xyz_m": str(place[:3, 3].tolist())}
    episodes = [start | {"policy": name} for name in ("first", "second")]

    def idle(observation):
        return np.array([0, 0, 0, 0, 0, 0, -1.0])

    path = tmp_path / "real.csv"
    run_trials(world, episodes[:1], {"first": idle}, np.eye(4), path)
    skilled = dict.fromkeys(("first", "second"), SCRIPTED_POLICIES["precise"])
    run_trials(world, episodes, skilled, np.eye(4), path)
    assert [(row["policy"], row["success"]) for row in read_rows(path)] == [("first", "0"), ("second", "1")]


def test_steps_resume_and_only_an_optional_one_may_be_refused(tmp_path):
    (scene := tmp_path / "scene").mkdir()
    (scene / "log").write_text("")

    def append(folder):
        (folder / "log").write_text((folder / "log").read_text() + "x")

    def interrupt(folder):
        append(folder)
        raise KeyboardInterrupt

    def refuse(folder):
        run_simbridge("inspect", folder / "nothing")

    first = [Step("one", append), Step("two", refuse, is_optional=True)]
    with pytest.raises(KeyboardInterrupt):
        apply_steps(scene, [*first, Step("three", interrupt)], tmp_path / "steps")
    steps = [Step("one", interrupt), Step("two", interrupt), Step("three", append)]
    last, refusals = apply_steps(scene, steps, tmp_path / "steps")
    assert (last / "log").read_text() == "xx"
    assert list(refusals) == ["two"] and "does not exist" in refusals["two"]
    with pytest.raises(RefusalError):
        apply_steps(scene, [*steps, Step("four", refuse)], tmp_path / "steps")


def test_a_run_cannot_be_resumed_with_another_protocol(tmp_path):
    assert register_run(REHEARSAL, tmp_path) == 1
    with pytest.raises(ValueError, match="another protocol"):
        register_run(replace(REHEARSAL, episodes=3), tmp_path)


@pytest.mark.parametrize(
    ("simulated", "real", "verdicts"),
    [
        (50, 40, ["Met", "Met", "Met"]),
        (95, 15, ["Missed", "Missed", "Missed"]),
        (4, 2, ["Met", "Met", "Not shown"]),
    ],
)
def test_the_aims_are_judged_on_the_measured_rates(simulated, real, verdicts):
    def make_episodes(fixed_camera_successes):
        counts = [fixed_camera_successes, 90, 80, 25, 100, 70, 55, 10]
        return [
            {"policy": policy, "seed": seed, "success": seed < count}
            for policy, count in zip([*CAMERA_POLICIES, *SCRIPTED_POLICIES], counts, strict=True)
            for seed in range(100)
        ]

    rows = list(compare_sides(make_episodes(simulated), make_episodes(real)))
    assert [row[-1].partition(":")[0] for row in rows[:3]] == verdicts
    assert rows[2][1].startswith(f"+{simulated - real}.0 ")
