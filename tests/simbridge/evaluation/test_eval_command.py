import csv
import logging
import subprocess
import sys

import cv2
import numpy as np
import pytest

from simbridge import evaluate
from simbridge.cli.main import main
from simbridge.evaluation.outputs import write_outputs
from simbridge.evaluation.videos import CLOSING_SECONDS, PANEL_SIZE

POLICIES = """
def still(observation):
    return [[0] * 7] * 200

def short(observation):
    return [0] * 6
"""


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def frames_of(path):
    video, frames = cv2.VideoCapture(str(path)), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame[..., ::-1].astype(int))
    return frames


@pytest.fixture
def refusal(tmp_path, monkeypatch, capfd):
    """Runs a command that must be refused, in a folder that holds `attempts.py`, and returns its message."""
    (tmp_path / "attempts.py").write_text(POLICIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for package in ("reconstruct", "simbridge"):  # The command takes these loggers over.
        for setting in ("handlers", "propagate", "level"):
            logger = logging.getLogger(package)
            monkeypatch.setattr(logger, setting, getattr(logger, setting))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["simbridge", "eval", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capfd.readouterr()
        assert (stop.value.code, printed.out) == (2, "")
        return printed.err

    yield run
    sys.modules.pop("attempts", None)


def test_eval_prints_a_ranking_and_writes_both_tables(table_scene, tmp_path):
    (tmp_path / "attempts.py").write_text(POLICIES)
    options = (
        "--task lift --target can --policy attempts:still --policy expert --episodes 2 --videos 0 -o out"
    )
    line = [sys.executable, "-m", "simbridge", "eval", table_scene.folder, *options.split()]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    title, _, *ranking = done.stdout.splitlines()
    assert title == "lift: can in table"
    assert [row.split()[:3] for row in ranking] == [["1", "expert", "2/2"], ["2", "attempts:still", "0/2"]]
    assert "pybullet" not in done.stderr.lower()
    episodes, results = table(tmp_path / "out/episodes.csv"), table(tmp_path / "out/results.csv")
    assert list(episodes[0])[:4] == ["policy", "task", "episode", "success"]
    assert [list(row.values())[:4] for row in episodes] == [
        ["attempts:still", "lift", "0", "0"],
        ["expert", "lift", "0", "1"],
        ["attempts:still", "lift", "1", "0"],
        ["expert", "lift", "1", "1"],
    ]
    counts = [(row["policy"], row["successes"], row["trials"], row["task_version"]) for row in results]
    assert counts == [("expert", "2", "2", "1"), ("attempts:still", "0", "2", "1")]
    assert not (tmp_path / "out/videos").exists()


def test_the_video_shows_the_target_moving_onto_the_goal(table_scene, tmp_path):
    results = evaluate(table_scene, "push", {"My/Expert": "expert"}, episodes=1, target="box", seed=1000)
    ((path, episode),) = write_outputs(results, tmp_path).items()
    assert path == tmp_path / "videos/my_expert-000-success.webm"
    frames = frames_of(path)
    assert len(frames) == len(episode.actions) + episode.control.steps(CLOSING_SECONDS)

    def middle_of(channel, frame):
        fixed = frame[:PANEL_SIZE, :PANEL_SIZE]
        return np.argwhere(fixed[..., channel] > np.delete(fixed, channel, 2).max(axis=2) + 80).mean(axis=0)

    goal = middle_of(1, frames[0])
    at_first, at_last = (np.linalg.norm(middle_of(0, frames[index]) - goal) for index in (0, -1))
    assert at_last < 0.5 * at_first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--task stack --policy expert", "Unknown task 'stack'"),
        ("--task lift --target mug --policy expert", "Unknown object 'mug'"),
        ("--task lift --policy oracle", "Unknown policy 'oracle'"),
        ("--task lift --target slab --policy expert", "16.0 x 12.0 x 3.0 cm"),
        ("--task reach --policy expert --episodes 0", "episodes is 0"),
        ("--task reach --policy expert --videos -1", "videos is -1"),
        ("--task reach --policy expert --policy attempts:short", "has shape (6,)"),
        ("nowhere --task reach --policy expert", "nowhere is not a folder"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(table_scene, refusal, tmp_path, options, message):
    (line,) = refusal(table_scene.folder, *options.split(), "-o", "new/out").splitlines()
    assert line.startswith("error: ") and message in line
    assert [path.name for path in tmp_path.iterdir()] == ["attempts.py"]


def test_the_scene_is_not_overwritten_with_its_evaluation(table_scene, refusal):
    message = refusal(table_scene.folder, "--task", "reach", "--policy", "expert", "-o", table_scene.folder)
    assert "is not empty" in message
    assert (table_scene.folder / "scene.json").is_file()
