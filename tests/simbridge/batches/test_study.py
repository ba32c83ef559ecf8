import csv
import json
import shutil

import pytest

from reconstruct.core.errors import InputError
from reconstruct.runtime.config_files import read_toml
from simbridge.batches.study_file import Study, expand_policies
from tests.released.samples import SAMPLES
from tests.simbridge.cli.commands import refusal, run

STUDY = """
scans = "scans/lost"
scenes = ["table", "bare"]
tasks = ["lift"]
policies = ["expert", "random", "checkpoints/*", "still=mine:still", "script.py:act"]
real = "real.csv"

[eval]
episodes = 50
horizon = 8
videos = 0
real_starts = 0
workers = 1
"""


@pytest.mark.slow
def test_a_study_does_what_it_can_explains_the_rest_and_redoes_nothing(
    table_scene, bare_scene, tmp_path, tab
):
    home = tmp_path / "lab"
    for scene in (table_scene, bare_scene):
        shutil.copytree(scene.folder, home / scene.folder.name)
    shutil.copytree(SAMPLES / "policy", home / "checkpoints" / "007")
    (home / "checkpoints" / "cut.pt").write_bytes(b"PK")
    (home / "script.py").write_text("raise SystemExit(2)")
    (home / "mine.py").write_text("def still(observation):\n    return [[0] * 7] * 200\n")
    (home / "real.csv").write_text(
        "policy,task,successes,trials\nexpert,lift,9,10\nrandom,lift,0,10\n007,lift,1,10\n"
    )
    (home / "night.toml").write_text(STUDY)
    first, out = run("run", "lab/night.toml", "--episodes", "2", cwd=tmp_path), home / "night"
    assert first.returncode == 2 and "Traceback" not in first.stderr, first.stderr
    summary = json.loads((out / "summary.json").read_text())
    assert {each["name"]: each["status"] for each in summary["scenes"] + summary["steps"]} == {
        "lost": "refused",
        "policy cut.pt": "refused",
        "policy script.py:act": "refused",
        "lift in bare": "refused",
        "evaluation": "done",
        "correlation": "done",
    }
    assert "no movable object" in first.stdout and "does not exist" in first.stdout
    rows = csv.DictReader((out / "evaluation" / "results.csv").read_text().splitlines())
    assert {row["policy"]: row["trials"] for row in rows} == dict.fromkeys(
        ["expert", "random", "007", "still"], "2"
    )
    assert json.loads((out / "correlation" / "correlation.json").read_text())["pooled"]["pearson"] > 0.9
    tab.goto((out / "index.html").as_uri())
    assert tab.locator(".board tbody th").first.inner_text() == "expert"
    assert "Scene grade: poor" in tab.inner_text(".board") and summary["scene_grades"] == {"table": "poor"}
    tab.get_by_role("link", name="correlation").click()
    assert "expert" in tab.inner_text("main")

    written = (out / "evaluation" / "episodes.csv").stat().st_ino
    second = run("run", "night.toml", "--episodes", "2", cwd=home)
    assert "Resuming from 8 of 8" in second.stderr
    assert (out / "evaluation" / "episodes.csv").stat().st_ino == written


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("polices = []", "Did you mean 'policies'"),
        ("[eval]\nepisods = 3", "Did you mean 'episodes'"),
        ("[build]\nqualty = 'draft'", "Did you mean 'quality'"),
        ("episodes = 3", r"belongs under \[eval\]"),
        ("[eval]\ntasks = 'lift'", "belongs at the top"),
        ("[eval]\nepisodes = 0", "eval.episodes is 0"),
        ("tasks = 3", "tasks is 3"),
        ("[eval]\ntimeout = -1", "eval.timeout is -1"),
        ("[policies]\nv1.2 = 'x'", "quote any name that has a dot"),
        ('scans = "C:\\Users"', "write / for each backslash"),
    ],
)
def test_a_wrong_key_or_value_is_refused_with_the_right_one(tmp_path, text, words):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        read_toml(tmp_path / "study.toml", Study)


@pytest.mark.slow
def test_a_mistake_in_the_study_is_refused_before_any_work(tmp_path):
    (tmp_path / "study.toml").write_text("scans = 'scans'\ntasks = 'lfit'\npolicies = 'expert'")
    assert "Did you mean 'lift'" in refusal(tmp_path, "run", "study.toml")


def test_policies_are_found_beside_the_file_and_named_by_what_tells_them_apart(tmp_path):
    for name in ("runs/a/last.pt", "runs/b/last.pt", "one.pt", "act.py", "expert"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    entries = ["runs/*/last.pt?control_rate=5", "x=one.pt", "act.py:f", "expert", "ws://box:1?preset=droid"]
    assert expand_policies(tmp_path / "study.toml", entries) == {
        "a/last.pt": f"{tmp_path}/runs/a/last.pt?control_rate=5",
        "b/last.pt": f"{tmp_path}/runs/b/last.pt?control_rate=5",
        "x": f"{tmp_path}/one.pt",
        "act.py:f": f"{tmp_path}/act.py:f",
        "expert": "expert",
        "ws://box:1?preset=droid": "ws://box:1?preset=droid",
    }
