import json
from dataclasses import replace

import numpy as np
import pytest

import simbridge
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.scene.writer import write_manifest
from simbridge.evaluation.grading import grade_scene
from simbridge.evaluation.policy_views import render_policy_views
from simbridge.placement import place_robot_and_cameras
from tests.simbridge import scenes
from tests.simbridge.cli.commands import run

pytestmark = pytest.mark.slow

BOX = {"box": scenes.Thing(scenes.block(0.07, 0.045, 0.05))}


def write_marked_scene(folder, file):
    """Write a scene of a box on a table that fills the cameras, with one file's splats marked as inferred."""
    manifest = read_manifest(scenes.write_scene(folder, BOX, table=(3.0, 3.0)))
    path = folder / {"box": manifest.objects[0].splats, "table": manifest.background.splats}[file]
    write_ply(path, read_ply(path).mark_inferred())
    origin = manifest.built_from.model_copy(update={"marks_inferred": True})
    write_manifest(folder, manifest.model_copy(update={"built_from": origin}))
    return folder


def render(scene, target=None):
    placed = replace(scene, manifest=place_robot_and_cameras(scene.folder, scene.manifest))
    return render_policy_views(placed, target)


def is_colored(rgb, color):
    directions = rgb / np.maximum(np.linalg.norm(rgb, axis=-1, keepdims=True), 1)
    return directions @ (color / np.linalg.norm(color)) > 0.99


def test_an_inferred_object_is_counted_wherever_it_shows_as_it_is_lifted(tmp_path):
    views = render(simbridge.load_scene(write_marked_scene(tmp_path, "box"), "cpu"))
    fixed, wrist = views.cameras
    assert views.target == "box" and list(wrist.summary.shares) == ["start", "grasp", "end"]
    assert (wrist.summary.mostly, wrist.summary.object) == ("object", "box")
    red, marked = is_colored(wrist.rgb, np.array(scenes.RED)), wrist.inferred > 0.5
    assert (red & marked).sum() > 0.8 * (red | marked).sum()  # Neither the robot nor the table counts.
    start, grasp, end = wrist.summary.shares.values()
    assert min(grasp, end) > 3 * start
    rows = [np.nonzero(image)[0].mean() for image in is_colored(fixed.rgb, np.array(scenes.RED))]
    assert rows[2] < rows[0] - 10


def test_an_edit_keeps_the_marks_and_records_the_shares_for_the_grade(tmp_path):
    folder = write_marked_scene(tmp_path / "scene", "table")
    scene = simbridge.edit(folder, {"objects": {"box": {"name": "brick"}}})
    checks = [check for check in grade_scene(folder, scene.manifest).checks if check.topic == "inferred"]
    assert [check.level for check in checks] == ["poor", "poor"]
    assert "of the wrist camera's pixels" in checks[1].finding and "at the grasp" in checks[1].finding
    assert "At least" not in checks[1].finding and "empty table" in checks[1].fix


def test_without_marks_the_command_counts_uncovered_pixels_as_a_lower_bound(tmp_path):
    folder = scenes.write_scene(tmp_path / "scene", BOX, table=(0.3, 0.3))
    checks = json.loads(run("grade", folder, "--json").stdout)["checks"]
    fixed, _ = (check for check in checks if check["topic"] == "inferred")
    assert (
        fixed["level"] != "ready" and fixed["finding"].startswith("At least") and "backdrop" in fixed["fix"]
    )


def test_without_a_grasp_the_hand_only_approaches(table_scene, bare_scene):
    for views, target in ((render(table_scene, target=3), "slab"), (render(bare_scene), None)):
        assert views.target == target and list(views.cameras[0].summary.shares) == ["start", "approach"]
    assert not render_policy_views(bare_scene).cameras
