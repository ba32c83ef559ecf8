import logging
import shutil
import sys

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


def test_episodes_are_played_again_once_the_task_or_a_file_of_the_scene_has_changed(
    tmp_path, caplog, monkeypatch
):
    scene, task = shutil.copytree(SAMPLES / "scene", tmp_path / "scene"), tmp_path / "brief_task.py"
    monkeypatch.syspath_prepend(tmp_path)

    def played():
        caplog.clear()
        with caplog.at_level(logging.INFO, "simbridge"):
            (row,) = evaluate(scene, task, "random", 1, journal=tmp_path / "kept").episode_rows()
        del sys.modules[task.stem]
        return row["progress"], "Going on" in caplog.text

    task.write_text(TASK.format(0.5))
    assert [played(), played()] == [(0.5, False), (0.5, True)]
    task.write_text(TASK.format(0.75))
    assert played() == (0.75, False)
    with (scene / "objects/mug/collision.obj").open("a") as file:
        file.write("\n")
    assert played() == (0.75, False)
