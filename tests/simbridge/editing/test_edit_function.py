import json
from pathlib import Path

import numpy as np
import pytest
import trimesh

import simbridge
from reconstruct.scene.reader import read_manifest
from simbridge.evaluation.grading import grade_scene
from tests.simbridge.scenes import Thing, block, write_scene

THINGS = {"box": Thing(block(0.06, 0.04, 0.08), (-0.15, 0)), "cube": Thing(block(0.04, 0.04, 0.04), (0, 0))}
OLD_SENTENCES = [
    "cube does not stay where it stands, so it is fixed. Scan it from all sides.",
    "The robot cannot get above every object from any free place. It stands at the best one.",
    "The convex decomposition of box failed, so it collides as a coarser shape.",
    "Only 5% of pixels have depth.",
]
REWORDED = [
    {"code": "unstable_object", "subject": "cube", "text": "First."},
    {"code": "robot_placement", "text": "Second."},
    {"code": "coarse_collision", "subject": "box", "text": "Third."},
    {"code": "sparse_depth", "text": "Fourth."},
]


@pytest.fixture
def folder(tmp_path):
    return write_scene(tmp_path / "scene", THINGS)


def test_a_dict_gives_the_scene_that_a_file_gives(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trimesh.creation.box([0.03] * 3).export("die.obj")
    Path("fix.toml").write_text(
        'objects.box = {name = "mug", mass = 0.25}\n'
        'add = [{name = "die", mesh = "die.obj", position = [0, 0.1]}]'
    )
    from_file = simbridge.edit("scene", "fix.toml", out="copy")
    assert from_file.folder == tmp_path / "copy" and read_manifest(folder).objects[0].name == "box"
    corrections = {
        "objects": {"box": {"name": "mug", "mass": np.float32(0.25)}},
        "add": ({"name": "die", "mesh": Path("die.obj"), "position": np.array([0, 0.1])},),
    }
    from_dict = simbridge.edit(simbridge.load_scene(folder, "cpu"), corrections)
    assert [entry.name for entry in from_dict.manifest.objects] == ["mug", "cube", "die"]
    assert from_dict.manifest == from_file.manifest == read_manifest(folder)


@pytest.mark.parametrize(
    ("corrections", "words"),
    [
        ({"objects": {"box": {"mas": 1}}}, "corrections: .*Did you mean 'mass'"),
        ({"objects": {"box": {"mass": "1"}}}, "objects.box.mass"),
        ({"objects": {"bxo": {"mass": 1}}}, "Did you mean 'box'"),
        ({1: 2}, "corrections"),
        ("absent.toml", "absent.toml"),
        (None, "Give a dict"),
    ],
)
def test_bad_corrections_are_refused_and_change_nothing(folder, corrections, words):
    before = read_manifest(folder)
    with pytest.raises(simbridge.InputError, match=words):
        simbridge.edit(folder, corrections)
    assert read_manifest(folder) == before


@pytest.mark.parametrize(
    "stored",
    [
        {"warnings": OLD_SENTENCES},
        {"warnings": [each["text"] for each in REWORDED], "warning_records": REWORDED},
    ],
    ids=["sentences alone", "reworded records"],
)
def test_an_edit_removes_the_warnings_that_it_makes_obsolete(folder, stored):
    fields = json.loads((folder / "scene.json").read_text())
    fields["quality"] |= stored
    (folder / "scene.json").write_text(json.dumps(fields))
    checks = grade_scene(folder, read_manifest(folder)).checks
    assert [check.fix for check in checks if check.topic == "build"] == stored["warnings"]
    simbridge.edit(folder, {"objects": {"cube": {"drop": True}}, "robot": {"position": [-0.6, 0]}})
    assert json.loads((folder / "scene.json").read_text())["quality"]["warnings"] == stored["warnings"][2:]
