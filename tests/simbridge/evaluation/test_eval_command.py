import csv
import logging
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import openpyxl
import pytest
from PIL import Image

from simbridge import correlate, evaluate
from simbridge.cli.main import main
from simbridge.evaluation.outputs import write_outputs
from simbridge.rollout.replays import LAST_FRAME_S, PANEL_SIZE_PX
from tests.simbridge.cli import commands

POLICIES = """
def still(observation):
    return [[0] * 7] * 200

def short(observation):
    return [0] * 6

def counted(observation):
    import pathlib, time
    with open("calls", "a") as file:
        file.write("x")
    while pathlib.Path("stall").exists() and len(pathlib.Path("calls").read_text()) > 2:
        time.sleep(0.05)
    return still(observation)
"""


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_frames(path):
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
        return re.sub(r".*: \d+ s so far\n", "", printed.err)  # A busy machine also prints progress.

    yield run
    sys.modules.pop("attempts", None)


@pytest.mark.slow
def test_eval_prints_a_ranking_and_writes_both_tables(table_scene, tmp_path):
    (tmp_path / "attempts.py").write_text(POLICIES)
    options = (
        "--task lift --target can --policy attempts:still --policy expert --episodes 2 --videos 0 -o out"
        " --horizon 8"
    )
    line = [sys.executable, "-m", "simbridge", "eval", table_scene.folder, *options.split()]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    title, grade, _, *ranking, tie = done.stdout.splitlines()
    assert title == "lift: can in table"
    assert grade.startswith("Scene grade: poor. No held-out frame shows the workspace.")
    assert 'class="grade poor">Scene grade: poor' in (tmp_path / "out/report.html").read_text()
    for name in ("results", "episodes", "comparisons"):
        assert {row["scene_grade"] for row in read_table(tmp_path / f"out/{name}.csv")} == {"poor"}
    assert [row.split()[:3] for row in ranking] == [
        ["1-2", "expert", "2/2"],
        ["1-2", "attempts:still", "0/2"],
    ]
    assert tie.startswith("expert and attempts:still are tied")
    assert "pybullet" not in done.stderr.lower()
    episodes, results = read_table(tmp_path / "out/episodes.csv"), read_table(tmp_path / "out/results.csv")
    assert list(episodes[0])[:4] == ["policy", "task", "episode", "success"]
    assert [list(row.values())[:4] for row in episodes] == [
        ["attempts:still", "lift", "0", "0"],
        ["expert", "lift", "0", "1"],
        ["attempts:still", "lift", "1", "0"],
        ["expert", "lift", "1", "1"],
    ]
    counts = [(row["policy"], row["successes"], row["trials"], row["task_version"]) for row in results]
    assert counts == [("expert", "2", "2", "2"), ("attempts:still", "0", "2", "2")]
    assert {row["seconds"] for row in episodes + results} == {"8.0"}
    assert not (tmp_path / "out/videos").exists()


@pytest.mark.slow
def test_the_video_shows_the_target_moving_onto_the_goal(table_scene, tmp_path):
    results = evaluate(table_scene, "push", {"My/Expert": "expert"}, episodes=1, target="box", seed=1000)
    ((path, episode),) = write_outputs(results, tmp_path).items()
    assert path == tmp_path / "videos/my_expert-000-success.webm"
    frames = read_frames(path)
    assert len(frames) == len(episode.actions) + episode.control.count_steps(LAST_FRAME_S)

    def middle_of(channel, frame):
        fixed = frame[:PANEL_SIZE_PX, :PANEL_SIZE_PX]
        return np.argwhere(fixed[..., channel] > np.delete(fixed, channel, 2).max(axis=2) + 80).mean(axis=0)

    goal = middle_of(1, frames[0])
    at_first, at_last = (np.linalg.norm(middle_of(0, frames[index]) - goal) for index in (0, -1))
    assert at_last < 0.5 * at_first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--task juggle --policy expert", "Unknown task 'juggle'"),
        ("--task lift --target mug --policy expert", "Unknown object 'mug'"),
        ("--task lift --policy oracle", "Unknown policy 'oracle'"),
        ("--task lift --target slab --policy expert", "16.0 x 12.0 x 3.0 cm"),
        ("--task reach --policy expert --episodes 0", "episodes is 0"),
        ("--task reach --policy expert --episodes 1000000000", "at most 1,000,000"),
        ("--task reach --policy expert --policy random --episodes 600000", "is 1,200,000"),
        ("--task reach --policy expert --horizon 0", "horizon is 0"),
        ("--task reach --policy expert --videos -1", "videos is -1"),
        ("--task reach --policy expert --timeout 0", "timeout is 0"),
        ("--task reach --policy a=expert --policy a=random", "2 policies are called 'a'"),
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


@pytest.mark.slow
def test_a_killed_run_resumes_where_it_stopped(bare_scene, tmp_path):
    (tmp_path / "attempts.py").write_text(POLICIES)
    (tmp_path / "stall").touch()
    calls = tmp_path / "calls"
    options = "--task reach --policy attempts:counted --policy expert --episodes 4 --videos 0 --real-starts 0"
    line = ("eval", bare_scene.folder, *options.split(), "--horizon", "4", "-o", "out")
    with commands.start(*line, cwd=tmp_path) as process:
        while process.poll() is None and not (calls.exists() and len(calls.read_text()) > 2):
            time.sleep(0.05)
        process.kill()
    (tmp_path / "stall").unlink()
    resumed = commands.run(*line, "--assume-unchanged", cwd=tmp_path)
    assert "Resuming from 4 of 8 episodes" in resumed.stderr
    assert len(calls.read_text()) == 3 + 2
    whole = evaluate(
        bare_scene,
        "reach",
        {"attempts:counted": lambda _: np.zeros((200, 7)), "expert": "expert"},
        4,
        horizon=4,
    )
    assert read_table(tmp_path / "out/episodes.csv") == [
        {k: str(v) for k, v in row.items()} | {"format_version": "1"} for row in whole.episode_rows()
    ]
    assert not list(tmp_path.glob(".out.episodes*"))


@pytest.mark.slow
def test_a_run_in_which_every_episode_breaks_says_so_in_its_status(bare_scene, tmp_path):
    (tmp_path / "attempts.py").write_text(POLICIES)
    options = "--task reach --policy attempts:short --episodes 2 --real-starts 0 -o out"
    done = commands.run("eval", bare_scene.folder, *options.split(), cwd=tmp_path)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "2 episodes (bad_action)" in done.stdout and "has shape (6,)" in done.stdout
    assert [(row["trials"], row["policy_errors"]) for row in read_table(tmp_path / "out/results.csv")] == [
        ("2", "2")
    ]


@pytest.mark.slow
def test_a_run_that_breaks_does_not_cost_the_earlier_results(bare_scene, tmp_path):
    (tmp_path / "attempts.py").write_text(POLICIES)
    options = "--task reach --horizon 1 --episodes 1 --videos 0 --real-starts 0 -o out"

    def run(*policies):
        named = [f"--policy={policy}" for policy in policies]
        return commands.run("eval", bare_scene.folder, *options.split(), *named, cwd=tmp_path)

    assert run("a=expert", "b=random").returncode == 0
    earlier = (tmp_path / "out/episodes.csv").read_bytes()
    broken = run("a=attempts:short")
    assert broken.returncode == 1 and "earlier results" in broken.stderr
    assert (tmp_path / "out/episodes.csv").read_bytes() == earlier
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))  # It does not listen.
        partial = run("a=expert", f"b=ws://127.0.0.1:{bound.getsockname()[1]}")
    assert partial.returncode == 1 and (tmp_path / "out/earlier-1/episodes.csv").read_bytes() == earlier
    left_out = read_table(tmp_path / "out/episodes.csv")[1]
    assert (left_out["success"], left_out["policy_error"], left_out["left_out"]) == ("", "", "unreachable")


@pytest.mark.slow
def test_a_filled_sheet_is_set_aside_when_the_target_changes(table_scene, tmp_path):
    options = "--task lift --policy expert --horizon 1 --episodes 1 --videos 0 -o out"
    sheet = tmp_path / "out/real-trials/sheet.csv"
    commands.run("eval", table_scene.folder, *options.split(), "--target=box", cwd=tmp_path)
    (row,), (episode,) = read_table(sheet), read_table(tmp_path / "out/episodes.csv")
    identity = (
        "target",
        "destination",
        "task_version",
        "seconds",
        "target_xyz_m",
        "goal_xyz_m",
        "joints_rad",
    )
    assert row["target"] == "box" and [row[key] for key in identity] == [episode[key] for key in identity]
    sheet.write_text(sheet.read_text().replace("expert,lift,0,", "expert,lift,0,1"))
    commands.run("eval", table_scene.folder, *options.split(), "--target=can", cwd=tmp_path)
    assert [(row["target"], row["success"]) for row in read_table(sheet)] == [("can", "")]
    assert [(row["target"], row["success"]) for row in read_table(sheet.with_suffix(".csv.kept"))] == [
        ("box", "1")
    ]


@pytest.mark.slow
def test_the_sheet_is_filled_in_correlated_and_never_lost(table_scene, tmp_path, tab):
    names = ["007", "=1+1", "<b>x</b>"]
    options = ["--task=lift", "--target=box", "--episodes=6", "--videos=0", "--real-starts=5", "--out=out"]
    options.append("--horizon=0.2")
    options += [word for name in names for word in ("--policy", f"{name}=expert")]
    assert commands.run("eval", table_scene.folder, *options, cwd=tmp_path).returncode == 0
    folder = tmp_path / "out/real-trials"
    book = openpyxl.load_workbook(folder / "sheet.xlsx")
    header, *rows = book.active.iter_rows()
    columns = [cell.value for cell in header]
    assert {(row[0].value, row[0].data_type) for row in rows} == {(name, "s") for name in names}
    assert len(rows) == 15 and "'=1+1" in (folder / "sheet.csv").read_text()
    for row in rows:
        row[columns.index("success")].value = "yes"
    book.save(folder / "sheet.xlsx")
    study = correlate(sim=tmp_path / "out/episodes.csv", real=folder / "sheet.xlsx")
    assert {(each.policy, each.paired_trials) for each in study.prediction_powered} == {(n, 5) for n in names}

    first, second = (np.asarray(Image.open(folder / rows[n][columns.index("picture")].value)) for n in (0, 3))
    outlines = [np.argwhere(picture[..., 3] == 255).mean(axis=0) for picture in (first, second)]
    red, green, _, _ = first[tuple(outlines[0].astype(int))].astype(int)
    assert red > green + 50 and np.linalg.norm(outlines[0] - outlines[1]) > 5
    tab.goto((folder / "overlay.html").as_uri())
    tab.select_option("#start", index=1)
    tab.wait_for_function("picture.complete && picture.naturalWidth == 960 && picture.src.includes('001')")
    tab.goto((tmp_path / "out/report.html").as_uri())
    assert set(tab.locator("tbody th").all_inner_texts()) == set(names)

    filled = shutil.copy(folder / "sheet.xlsx", tmp_path)
    assert commands.run("eval", table_scene.folder, *options, "--episodes=5", cwd=tmp_path).returncode == 0
    assert (folder / "sheet.xlsx").read_bytes() == Path(filled).read_bytes()
    options = ["--task", "reach", "--policy", "expert", "--episodes", "1", "--videos", "0", "-o", "out"]
    assert "ends in .kept" in commands.run("eval", table_scene.folder, *options, cwd=tmp_path).stderr
    assert (folder / "sheet.xlsx.kept").read_bytes() == Path(filled).read_bytes()
