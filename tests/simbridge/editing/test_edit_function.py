import json
from pathlib import Path

import numpy as np
import pytest
import trimesh

import simbridge
from reconstruct.core.warnings import BuildWarning
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.writer import write_manifest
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def store_warnings(folder, *warnings):
    write_manifest(folder, read_manifest(folder).with_warnings(*warnings))


def floor_warning(name):
    return BuildWarning("assumed_floor", f"{name} was given a floor.", name)


@pytest.mark.slow
def test_every_warning_about_a_dropped_object_goes_with_it(folder):
    store_warnings(folder, floor_warning("box"), floor_warning("cube"), BuildWarning("new", "Odd.", "box"))
    edited = simbridge.edit(folder, {"objects": {"box": {"drop": True}}})
    assert edited.manifest.quality.warning_records == [floor_warning("cube")]


@pytest.mark.slow
def test_warnings_follow_a_renamed_object(folder):
    def list_warnings(name):
        return [
            floor_warning(name),
            BuildWarning("unstable_object", f"{name} does not stay where it stands.", name),
            BuildWarning("coarse_collision", f"The decomposition of {name} failed, so it is a box.", name),
            floor_warning("cube"),
            BuildWarning("blur", "The photos of the box are blurred."),
        ]

    manifest = read_manifest(folder)
    box, cube = manifest.objects
    write_manifest(folder, manifest.model_copy(update={"objects": [cube], "fixtures": [box]}))
    store_warnings(folder, *list_warnings("box"))
    edited = simbridge.edit(folder, {"objects": {"box": {"name": "tea mug"}}})
    assert edited.manifest.quality.warning_records == list_warnings("tea mug")


@pytest.mark.slow
def test_an_edit_that_changes_the_robot_stores_its_placement_warning(tmp_path, caplog):
    tower = {"tower": Thing(block(0.3, 0.3, 1.8), (0, 0))}
    edited = simbridge.edit(write_scene(tmp_path / "scene", tower), {"robot": {"description": "panda"}})
    (warning,) = edited.manifest.find_warnings("robot_placement")
    assert caplog.text.count(warning.text) == 1
