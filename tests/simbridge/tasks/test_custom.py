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
