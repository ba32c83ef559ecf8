import logging
import shutil
import sys
from array import array
from importlib import import_module

import numpy as np
import pytest

from simbridge import evaluate
from tests.released.samples import SAMPLES

TASK = """
import simbridge

class Brief(simbridge.Task):
    seconds, needs_target = 0.2, False

    def success(self, now):
        return False

    def progress(self, now):
        return {}
"""


@pytest.mark.slow
def test_episodes_are_run_again_once_the_task_or_a_file_of_the_scene_has_changed(
    tmp_path, caplog, monkeypatch
):
    scene, task = shutil.copytree(SAMPLES / "scene", tmp_path / "scene"), tmp_path / "brief_task.py"
    monkeypatch.syspath_prepend(tmp_path)

    def run():
        caplog.clear()
        with caplog.at_level(logging.INFO, "simbridge"):
            (row,) = evaluate(scene, task, "random", 1, journal=tmp_path / "kept").episode_rows()
        del sys.modules[task.stem]
        return row["progress"], "Resuming" in caplog.text

    task.write_text(TASK.format(0.5))
    assert [run(), run()] == [(0.5, False), (0.5, True)]
    task.write_text(TASK.format(0.75))
    assert run() == (0.75, False)
    task.write_text(TASK.format(f"float(open({str(tmp_path / 'value')!r}).read())"))
    for value in (0.25, 0.5):
        (tmp_path / "value").write_text(str(value))
        assert run() == (value, False)
    task.write_text(TASK.format(0.75))
    assert run() == (0.75, True)
    with (scene / "objects/mug/collision.obj").open("a") as file:
        file.write("\n")
    assert run() == (0.75, False)


LOADERS = {
    "at import": "import numpy as np\nGAIN = np.load(PATH)\ndef act(seen): return np.full(7, GAIN)",
    "when called": "from numpy import load as read\ndef act(seen): return [read(PATH)] * 7",
    "through a helper": "import weights_helper\ndef act(seen): return [weights_helper.read(PATH)] * 7",
}


@pytest.fixture
def run_policy(bare_scene, tmp_path, monkeypatch, caplog):
    """Evaluates `weighted.py:act` as a new process would. Gives its first actions, and if any was reused."""
    monkeypatch.syspath_prepend(tmp_path)

    def run(episodes=1, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "simbridge"):
            policy, journal = f"{tmp_path}/weighted.py:act", tmp_path / "kept"
            results = evaluate(bare_scene, "reach", policy, episodes, horizon=0.2, journal=journal, **options)
        del sys.modules["weighted"]
        return [episode.actions[0, 0] for episode in results.episodes], "Resuming" in caplog.text

    return run


@pytest.mark.slow
@pytest.mark.parametrize("how", LOADERS)
def test_episodes_are_run_again_where_a_policy_may_load_weights(run_policy, tmp_path, how):
    weights = tmp_path / "weights.npy"
    (tmp_path / "weights_helper.py").write_text("from numpy import load as read")
    (tmp_path / "weighted.py").write_text(LOADERS[how].replace("PATH", repr(str(weights))))
    np.save(weights, 0.25)
    assert run_policy(2) == ([0.25, 0.25], False)
    np.save(weights, 0.5)
    assert run_policy(1) == ([0.5], False)
    assert run_policy(2, assume_unchanged=True) == ([0.5, 0.5], True)  # Nothing of the first weights is left.


def test_the_episodes_of_a_self_contained_policy_are_reused(run_policy, tmp_path):
    (tmp_path / "weighted.py").write_text("import numpy as np\ndef act(seen): return np.full(7, 0.5)")
    assert [run_policy(), run_policy()] == [([0.5], False), ([0.5], True)]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda gain: [[[[[gain]]]]], lambda gain: array("d", [gain])])
def test_episodes_are_run_again_where_the_program_hands_a_policy_its_model(run_policy, tmp_path, wrap):
    source = "import numpy as np\nMODEL = None\ndef act(seen): return np.full(7, np.sum(MODEL))"
    (tmp_path / "weighted.py").write_text(source)
    for gain in (0.25, 0.5):
        import_module("weighted").MODEL = wrap(gain)
        assert run_policy() == ([gain], False)


def test_the_episodes_of_a_policy_with_classes_and_constants_are_reused(run_policy, tmp_path):
    (tmp_path / "weighted.py").write_text(
        "from __future__ import annotations\n"
        "import abc, dataclasses, enum, typing, numpy as np\n"
        "from math import sin\n"
        "Phase = enum.Enum('Phase', 'UP DOWN')\n"
        "class Step(typing.NamedTuple): size: float = 0.5\n"
        "@dataclasses.dataclass\n"
        "class act(abc.ABC):\n"
        "    observations = ['state']\n"
        "    step: Step = Step()\n"
        "    def __call__(self, seen): return np.full(7, self.step.size)\n"
    )
    assert [run_policy(), run_policy()] == [([0.5], False), ([0.5], True)]
