import shutil
from contextlib import closing

import numpy as np
import pytest

import simbridge
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import look_at, make_pose, rotation_about_z
from reconstruct.runtime.hashing import hash_file, walk_files
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.writer import write_manifest
from simbridge.placement import place_robot_and_cameras
from simbridge.viewer import changes
from simbridge.viewer.session import SetupSession
from simbridge.viewer.text import format_text
from tests.simbridge.editing import test_extract
from tests.simbridge.scenes import BLUE, Thing, block

pytestmark = pytest.mark.slow

THINGS = {
    "box": Thing(block(0.06, 0.05, 0.08), (-0.08, 0.0)),
    "bar": Thing(block(0.1, 0.03, 0.03), (0.0, -0.12), 0.5, BLUE),
}
UP = (0, 0, 1)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A yellow block at (0.1, 0.1) is a part of the background."""
    folder = test_extract.write_scene(tmp_path_factory.mktemp("setup") / "scene", THINGS)
    write_manifest(folder, place_robot_and_cameras(folder, read_manifest(folder)))
    return folder


@pytest.fixture
def scene(original, tmp_path):
    return shutil.copytree(original, tmp_path / "scene")


@pytest.fixture
def session(scene):
    with closing(SetupSession(scene)) as session:
        yield session


def list_names(session):
    return set(session.preview.final.entries)


def test_changes_compose_and_edit_gives_exactly_the_preview(session, scene, without_sam):
    digests = [hash_file(file) for file in walk_files(scene)]
    changes.rename_object(session, "box", "carton")
    changes.extract_object(session, "block", np.array([0.1, 0.1, 0.06]), None)
    changes.split_object(session, "carton", ["carton", "top"], "z", 0.05)
    changes.rename_object(session, "top", "lid")
    changes.rename_object(session, "lid", "red lid")
    changes.merge_objects(session, ["carton", "red lid"], "whole")
    changes.rename_object(session, "block", "cheese")
    changes.drop_object(session, "bar")
    changes.place_robot(session, np.array([0.5, 0.05, -0.7]))
    changes.add_camera(session, "side", (0, 0.5, 0.4), (0, 0, 0), UP)
    changes.set_field_of_view(session, "side", 45)
    changes.drop_camera(session, "fixed")
    session.save()
    assert changes.describe_corrections(session.table) == [
        "Extract block",
        "Split box into carton and top",
        "Merge carton and top into whole",
        "Rename block to cheese",
        "Drop bar",
        "Place the robot",
        "Place the camera side",
        "Set fov_degrees of the camera side",
        "Drop the camera fixed",
    ]
    assert [hash_file(file) for file in walk_files(scene)] == digests
    previewed = session.preview.final.manifest
    assert list_names(session) == {"whole", "cheese"}
    assert previewed.robot.source == "assumed" and previewed.robot.stand_height_m
    edited = simbridge.edit(scene, scene.with_name("scene-setup.toml")).manifest
    from_report = {"quality": {"inferred"}}
    assert edited.model_dump(exclude=from_report) == previewed.model_dump(exclude=from_report)

    assert session.is_outdated()
    session.reload()
    assert not session.can_undo and session.is_saved
    changes.rename_object(session, "cheese", "butter")
    assert list_names(session) == {"whole", "butter"} and session.table["objects"]["block"] == {
        "name": "butter"
    }


def test_undo_and_redo_reach_the_file(session):
    changes.rename_object(session, "box", "carton")
    changes.rename_object(session, "bar", "ruler")
    session.save()
    session.undo()
    assert list_names(session) == {"carton", "bar"} and not session.is_saved
    session.save()
    assert session.file.path.read_text().strip() == '[objects.box]\nname = "carton"'
    session.redo()
    assert list_names(session) == {"carton", "ruler"}
    changes.rename_object(session, "carton", "box")
    assert session.table == {"objects": {"bar": {"name": "ruler"}}} and not session.can_redo


def test_a_refused_change_leaves_everything_as_it_was(session):
    changes.rename_object(session, "bar", "ruler")
    table, preview = session.table, session.preview
    refusals = [
        ("cannot be used", changes.rename_object, "box", "../box"),
        ("cannot be used", changes.rename_object, "box", ""),
        ("already an object", changes.rename_object, "box", "RULER"),
        ("still use bar", changes.rename_object, "box", "bar"),
        ("already an object", changes.split_object, "box", ["half", "half"], "z", 0.04),
        ("spans", changes.split_object, "box", ["a", "b"], "z", 0.08),
        ("inside box", changes.place_robot, np.array([-0.08, 0.0, 0.0])),
        ("cannot stand there", changes.place_robot, np.array([0.25, 0.25, 0.3])),
        ("no camera's name", changes.add_camera, "a b", (1, 0, 1), (0, 0, 0), UP),
        ("already a camera", changes.add_camera, "wrist", (1, 0, 1), (0, 0, 0), UP),
        ("fov_degrees", changes.set_field_of_view, "fixed", 200),
    ]
    for message, change, *arguments in refusals:
        with pytest.raises(InputError, match=message):
            change(session, *arguments)
        assert session.table is table and session.preview is preview and preview.final.folder.exists()
    session.undo()
    assert not session.can_undo


def test_the_robot_and_a_wrist_camera_go_where_they_are_put(session):
    changes.place_robot(session, np.array([0.0, 0.5, 0.001]))
    changes.turn_robot(session, np.array([0.3, 0.2, 0.0]))
    wrist, tool = session.preview.final.manifest.cameras[1], look_at((0.1, 0, 0.3), (0.1, 0.1, 0))
    changes.move_camera(session, wrist, tool, (0.2, 0, 0.4), (0, 0, 0), UP)
    changes.add_camera(session, "spare", (1, 0, 1), (0, 0, 0), UP)
    changes.drop_camera(session, "spare")
    manifest = session.preview.final.manifest
    expected = make_pose(rotation_about_z(-np.pi / 4), (0, 0.5, 0))
    assert np.allclose(manifest.robot.scene_from_base, expected, atol=1e-3)
    assert list(session.table["cameras"]) == ["wrist"] and manifest.cameras[1].mount == "tool"
    assert np.allclose(
        tool @ manifest.cameras[1].mount_from_camera, look_at((0.2, 0, 0.4), (0, 0, 0)), atol=1e-3
    )


def test_a_file_is_continued_and_what_others_write_meanwhile_is_kept(scene):
    (path := scene.with_name("mine.toml")).write_text(
        '[objects.box]\nname = "carton"\nmass = 0.1  # Weighed.\n'
    )
    with closing(SetupSession(scene, path)) as session:
        with pytest.raises(InputError, match="sets `mass` of box"):
            changes.split_object(session, "carton", ["a", "b"], "z", 0.04)
        changes.rename_object(session, "carton", "tin")
        path.write_text(path.read_text() + "\n[objects.bar]\nfriction = 0.2\n")
        session.save()
        expected = '[objects.box]\nname = "tin"\nmass = 0.1  # Weighed.\n\n[objects.bar]\nfriction = 0.2\n'
        assert path.read_text() == expected and session.preview.final.entries["bar"].friction.value == 0.2

        changes.rename_object(session, "tin", "mine")
        path.write_text(theirs := expected.replace("tin", "theirs"))
        session.save()
        assert path.read_text() == theirs and 'name = "mine"' in scene.with_name("mine-2.toml").read_text()


def test_an_earlier_default_file_is_left_alone(scene):
    scene.with_name("scene-setup.toml").write_text("Not even TOML.")
    with closing(SetupSession(scene)) as session:
        assert session.file.path == scene.with_name("scene-setup-2.toml") and not session.table


def test_a_name_is_shown_as_text():
    assert "<img" not in format_text("<img src=x> *a*") and "&lt;img src=x&gt; *a*" in format_text(
        "<img src=x> *a*"
    )
