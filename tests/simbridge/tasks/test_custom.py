import numpy as np
import pytest

import simbridge
from simbridge import InputError
from tests.simbridge.playing import STAY_OPEN, expert_episode, repeat

FILE = """
import simbridge

class TouchTop(simbridge.Task):
    instruction = "touch {target}"
    seconds = 4

    def success(self, now):
        return now.touching("robot", "target")

    def expert(self, now):
        over = abs(now.tool - now.target)[:2, 3].max() < 0.01
        return now.target[:3, 3] + (0, 0, 0.054 if over else 0.15), 1.0
"""


class Hover(simbridge.Task):
    needs_target, seconds = False, 1

    def goal(self, now, rng):
        return now.tool[:3, 3] + (0, 0, rng.uniform(0.05, 0.1))

    def success(self, now):
        return self.progress(now) > 0.9

    def progress(self, now):
        return 1 - np.linalg.norm(now.tool[:3, 3] - now.goal) / 0.1


def test_a_file_is_a_task_for_environments_and_for_workers(table_scene, open_env, tmp_path):
    (file := tmp_path / "touch_top.py").write_text(FILE)
    info = expert_episode(open_env(table_scene, file, "box"), 1000)[-1][4]
    assert info == {"is_success": True, "progress": 1.0, "instruction": "touch box"}
    rows = simbridge.evaluate(table_scene, f"{file}:TouchTop", ["expert"], 2, target="box", workers=2).rows()
    assert [(row["task"], row["successes"]) for row in rows] == [("touch_top", 2)]


def test_a_class_has_its_own_goal_progress_and_horizon(bare_scene, open_env):
    env = open_env(bare_scene, Hover)
    env.reset(seed=0)
    assert env.step(STAY_OPEN)[4]["progress"] < env.step(STAY_OPEN + np.eye(7)[2])[4]["progress"]
    assert not repeat(env, STAY_OPEN, 12)[3] and env.step(STAY_OPEN)[3]
    with pytest.raises(InputError, match="Hover has no expert"):
        expert_episode(env, 0)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "no rule for success"),
        ({"success": lambda *_: False, "seconds": "ten"}, "seconds is 'ten'"),
        ({"success": lambda *_: False, "name": "lift"}, "like one of ours"),
        ({"success": lambda _, now: now.touching("robot", "mug")}, "Unknown body 'mug'.*table, box"),
        ({"success": lambda *_: False, "goal": lambda *_: (0, 0)}, r"shape \(2,\)"),
    ],
)
def test_a_faulty_task_is_refused_with_its_fix(table_scene, open_env, members, message):
    with pytest.raises(InputError, match=message):
        open_env(table_scene, type("Mine", (simbridge.Task,), members), "box")


class RiseOnce(simbridge.Task):
    """Succeeds for the rest of the episode once the tool has been 5 cm above where `goal` saw it."""

    needs_target, seconds = False, 1

    def goal(self, now, rng):
        self.height = now.tool[2, 3] + 0.05
        return now.tool[:3, 3]

    def success(self, now):
        if now.tool[2, 3] > self.height:
            self.remember()
        return self.recall()


class InTheInstance(RiseOnce):
    def __init__(self):
        self.risen = False

    def remember(self):
        self.risen = True

    def recall(self):
        return self.risen


class InAListOfTheClass(RiseOnce):
    events = []  # noqa: RUF012

    def remember(self):
        self.events.append("risen")

    def recall(self):
        return bool(self.events)


class OnTheClass(RiseOnce):
    def remember(self):
        OnTheClass.risen = True

    def recall(self):
        return hasattr(OnTheClass, "risen")


RISE = STAY_OPEN + 0.5 * np.eye(7)[2]
MEMORIES = [InTheInstance, InAListOfTheClass, OnTheClass]


@pytest.mark.parametrize("task", MEMORIES)
def test_a_task_remembers_nothing_of_another_episode_or_policy(bare_scene, task):
    policies = {"rising": lambda _: RISE, "idle": lambda _: STAY_OPEN}
    rows = simbridge.evaluate(bare_scene, task, policies, 2).rows()
    assert {row["policy"]: row["successes"] for row in rows} == {"rising": 2, "idle": 0}


@pytest.mark.parametrize("task", MEMORIES)
def test_environments_in_one_process_share_no_state_of_their_task(bare_scene, task):
    with simbridge.make_vector_env(bare_scene, task, num_envs=2, workers=0) as envs:
        for actions, successes in (([RISE, STAY_OPEN], [True, False]), ([STAY_OPEN, RISE], [False, True])):
            envs.reset(seed=0)
            infos = envs.step(np.repeat(np.array(actions)[:, None], 15, axis=1))[4]
            assert infos["is_success"].tolist() == successes


def test_the_fixed_start_has_fresh_state_each_time_that_it_is_used(bare_scene, open_env):
    finds_starts = True

    class Crowded(InTheInstance):
        def goal(self, now, rng):
            self.first = now
            return super().goal(now, rng) if finds_starts else None

    env = open_env(bare_scene, Crowded)
    finds_starts = False
    for action, succeeds in ((RISE, True), (STAY_OPEN, False)):
        env.reset(seed=0)
        assert repeat(env, action, 15)[4]["is_success"] == succeeds
