import json

import pytest

from reconstruct.core.warnings import NO_PERCEPTUAL_DISTANCE, BuildWarning
from reconstruct.scene.manifest import Quality, UnseenSurface
from simbridge.evaluation.grading import grade_scene
from simbridge.placement import place_robot_and_cameras
from simbridge.tasks.lift import Lift
from tests.simbridge.cli.commands import run

GOOD = Quality(workspace_psnr_db=30, workspace_depth_error_m=0.001)


@pytest.fixture(scope="module")
def known(table_scene):
    """A manifest in which everything is well scanned, measured and calibrated."""
    fields = (
        place_robot_and_cameras(table_scene.folder, table_scene.manifest)
        .model_dump_json()
        .replace('"assumed"', '"measured"')
    )
    plain = '{"matrix":[[1,0,0],[0,1,0],[0,0,1]],"offset":[0,0,0],"power":1}'
    fields = fields.replace('"calibrated":false', '"calibrated":true').replace(
        '"color_map":null', f'"color_map":{plain}'
    )
    return table_scene.manifest.model_validate_json(fields).model_copy(update={"quality": GOOD})


def with_box(manifest, **changes):
    box, *others = manifest.objects
    return manifest.model_copy(update={"objects": [box.model_copy(update=changes), *others]})


def outcome(scene, manifest, *task):
    result = grade_scene(scene.folder, manifest, *task)
    return result.level, [check.fix for check in result.checks if check.level != "ready"]


def test_a_scene_is_ready_only_once_nothing_is_assumed(table_scene, known):
    assert outcome(table_scene, known) == ("ready", [])
    unmeasured = known.with_warnings(BuildWarning(NO_PERCEPTUAL_DISTANCE, "It was not measured."))
    assert outcome(table_scene, unmeasured) == ("ready", [])
    level, (fix,) = outcome(table_scene, with_box(known, mass=table_scene.manifest.objects[0].mass))
    assert level == "usable" and fix.startswith("Weigh box")


@pytest.mark.slow
def test_each_shortfall_of_the_scan_makes_it_poor_and_names_its_fix(table_scene, known):
    hovering = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0.02], [0, 0, 0, 1]]
    faults = {
        "Scan the left side of box.": with_box(known, unseen=UnseenSurface(share=0.5, side="left")),
        "Scan the foot of box": with_box(known, scene_from_object=hovering),
        "Scan again more slowly": known.model_copy(
            update={"quality": GOOD.model_copy(update={"workspace_psnr_db": 17})}
        ),
        "Scan from nearer": known.model_copy(
            update={"quality": GOOD.model_copy(update={"workspace_depth_error_m": 0.02})}
        ),
        "Scan again from nearer": known.model_copy(
            update={"quality": GOOD.model_copy(update={"workspace_perceptual_distance": 0.6})}
        ),
        "Walk around": known.model_copy(update={"scan_cameras": known.scan_cameras[:1]}),
        "Scan objects": known.model_copy(update={"objects": []}),
    }
    for start, manifest in faults.items():
        level, (fix,) = outcome(table_scene, manifest)
        assert level == "poor" and fix.startswith(start)


@pytest.mark.slow
def test_a_task_is_judged_by_its_target_and_by_whether_it_can_be_done(table_scene, known):
    manifest = with_box(known, unseen=UnseenSurface(share=0.5, side="left"))
    box, can, _, slab = range(4)
    assert [outcome(table_scene, manifest, Lift, k)[0] for k in (box, can, slab)] == [
        "poor",
        "ready",
        "usable",
    ]


@pytest.mark.slow
def test_the_command_prints_the_checks(table_scene):
    result = json.loads(
        run("grade", table_scene.folder, "--task", "push", "--target", "box", "--json").stdout
    )
    assert (result["subject"], result["grade"]) == ("push box", "poor")
    assert result["checks"][0]["finding"] == "No held-out frame shows the workspace."
