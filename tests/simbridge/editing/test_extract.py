import re
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh

import simbridge
from cuda_kernels.gaussians import concatenate
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, look_at, make_pose, transform_points
from reconstruct.physics.settling import measure_drifts
from reconstruct.scene.manifest import Camera, Robot, Support
from reconstruct.scene.previous import PreviousScene
from reconstruct.scene.reader import read_manifest, read_triangles
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.scene.writer import write_manifest
from simbridge.building.carry_over import carry_over_edits
from simbridge.reports.viewpoints import list_numbered_cameras
from tests.simbridge import scenes
from tests.simbridge.scenes import BLUE, GREY, INTRINSICS, RED, YELLOW, Thing, block, can

pytestmark = pytest.mark.slow

MISSED_AT, MISSED_SIZE = (0.1, 0.1, 0), (0.07, 0.05, 0.06)
TOUCHING = {
    "box": Thing(block(0.1, 0.07, 0.07), (-0.06, -0.05), color=RED),
    "can": Thing(can(0.025, 0.045), (0.0155, -0.05), color=BLUE),
}
EYES = [(0.45 * np.cos(angle), 0.45 * np.sin(angle), 0.45) for angle in (0.3, 1.9, 3.4, 5.0)]
AROUND_MISSED = "box = [[0.05, 0.05, 0], [0.15, 0.15, 0.1]]"


def write_scene(folder, things=TOUCHING, with_missed=True):
    """A yellow block is a part of the background, and a shelf stands for its top."""
    missed = trimesh.Trimesh(
        *trimesh.remesh.subdivide_to_size(*_arrays(block(*MISSED_SIZE, MISSED_AT)[0]), 0.02)
    )
    scenes.write_scene(folder, things, table=(0.6, 0.6), fixtures=[missed] if with_missed else [])
    manifest = read_manifest(folder)
    table = scenes._splats(block(0.6, 0.6, 0.001, (0, 0, -0.001)), GREY, 0.008)
    hidden = (np.abs(table.means.numpy() - MISSED_AT)[:, :2] < np.divide(MISSED_SIZE[:2], 2)).all(axis=1)
    splats = [table[torch.from_numpy(~hidden)], scenes._splats([missed], YELLOW, 0.004)]
    write_ply(folder / manifest.background.splats, concatenate(splats) if with_missed else table)
    assumed = {"friction": {"value": 0.8}, "restitution": {"value": 0.1}}
    top = make_pose(None, (*MISSED_AT[:2], MISSED_SIZE[2]))
    shelf = Support(name="shelf", scene_from_support=top, size=[*MISSED_SIZE[:2], 0.012], **assumed)
    lens = {"mount": "scene", "intrinsics": INTRINSICS, "width": 160, "height": 120}
    cameras = [Camera(name="scan", mount_from_camera=look_at(eye, (0, 0, 0)), **lens) for eye in EYES]
    supports = [*manifest.supports, shelf] if with_missed else manifest.supports
    write_manifest(folder, manifest.model_copy(update={"scan_cameras": cameras, "supports": supports}))
    return folder


def _arrays(mesh):
    return mesh.vertices, mesh.faces


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path / "scene")


def edit(scene, text):
    (file := scene.parent / "corrections.toml").write_text(text, encoding="utf-8")
    return {entry.name: entry for entry in simbridge.edit(scene, file).manifest.objects}


def project_to_picture(scene, picture, point):
    camera = list_numbered_cameras(read_manifest(scene))[picture - 1]
    x, y, depth = camera.intrinsics @ transform_points(
        invert(np.array(camera.mount_from_camera)), np.array(point)
    )
    return [round(x / depth), round(y / depth)]


def render_color_from_above(scene, place, **poses):
    camera = look_at((*place, 0.5), (*place, 0), (0, 1, 0))
    return simbridge.load_scene(scene).render(INTRINSICS, camera, 160, 120, poses).rgb[60, 80] / 255


def test_a_click_in_the_report_splits_an_object_from_its_neighbor(scene, tab):
    edit(scene, 'merge = [{objects = ["box", "can"], name = "pile"}]\nobjects.pile.mass = 0.6')
    tab.goto((scene / "report.html").as_uri())
    figure, pixel = tab.locator(".pointable").nth(0), project_to_picture(scene, 1, (0.0155, -0.05, 0.045))
    scale = figure.locator("img").bounding_box()["width"] / 640
    figure.locator("img").click(position={"x": scale * (pixel[0] + 0.5), "y": scale * (pixel[1] + 0.5)})
    pasted = figure.locator("pre").inner_text()
    assert tomllib.loads(pasted)["extract"][0]["pixel"] == pytest.approx(pixel, abs=2)
    shown = re.search(r"near \[(.*)\]", figure.locator("output").inner_text())[1]
    assert [*map(float, shown.split(","))] == pytest.approx([0.0155, -0.05, 0.045], abs=0.012)

    objects = edit(scene, pasted)
    assert objects["my_object"].size == pytest.approx([0.05, 0.05, 0.045], abs=0.008)
    assert objects["pile"].size == pytest.approx([0.1, 0.07, 0.07], abs=0.008)
    assert objects["my_object"].mass.value + objects["pile"].mass.value == pytest.approx(0.6)
    assert all(trimesh.Trimesh(*read_triangles(scene / each.mesh)).is_volume for each in objects.values())
    assert max(measure_drifts(scene, read_manifest(scene), 2)) < 0.002
    away = make_pose(None, (0.2, -0.2, 0))
    assert render_color_from_above(scene, (0.02, -0.05), my_object=away) == pytest.approx(GREY, abs=0.1)
    assert render_color_from_above(scene, (0.2, -0.2), my_object=away) == pytest.approx(BLUE, abs=0.1)


def test_without_weights_a_point_takes_a_missed_object_out_of_the_background_once(scene, without_sam, caplog):
    text = 'extract = [{name = "block", point = [0.1, 0.1, 0.03]}]\nobjects.block.mass = 0.2'
    found = edit(scene, text)["block"]
    manifest = read_manifest(scene)
    assert "geometry alone" in caplog.text
    assert (found.size, found.mass.value) == (pytest.approx(MISSED_SIZE, abs=0.008), 0.2)
    assert manifest.background.collision is None
    assert [support.name for support in manifest.supports] == ["table"]
    away = make_pose(None, (0.2, -0.2, 0))
    assert render_color_from_above(scene, MISSED_AT[:2], block=away) == pytest.approx(GREY, abs=0.1)
    assert render_color_from_above(scene, (0.2, -0.2), block=away) == pytest.approx(YELLOW, abs=0.1)
    edit(scene, text)
    assert read_manifest(scene) == manifest


def test_a_box_takes_the_upper_of_two_stacked_objects_and_the_same_file_can_split_it(tmp_path):
    stack = Thing(block(0.12, 0.1, 0.04) + block(0.05, 0.04, 0.05, (0, 0, 0.04)))
    scene = write_scene(tmp_path / "scene", {"stack": stack}, with_missed=False)
    text = 'extract = [{name = "top", box = [[-0.04, -0.04, 0.045], [0.04, 0.04, 0.2]]}]\n'
    objects = edit(scene, text + 'split = [{object = "top", names = ["left", "right"], axis = "x"}]')
    assert set(objects) == {"stack", "left", "right"}
    assert objects["stack"].size == pytest.approx([0.12, 0.1, 0.04], abs=0.008)
    assert objects["left"].scene_from_object[2][3] == pytest.approx(0.04, abs=0.005)


def test_a_stated_shape_rescues_what_does_not_show_and_a_fixture_is_freed(scene, without_sam):
    edit(scene, "objects.can.fixed = true")
    text = """extract = [
        {name = "glass", box = [[-0.15, 0.1, -0.01], [-0.1, 0.15, 0.12]], shape = "cylinder"},
        {name = "tin", point = [0.0155, -0.05, 0.045]},
    ]"""
    objects = edit(scene, text)
    assert set(objects) == {"box", "glass", "tin"}
    assert trimesh.Trimesh(*read_triangles(scene / objects["glass"].mesh)).volume == pytest.approx(
        np.pi * 0.025**2 * 0.12, rel=0.03
    )


def test_an_object_without_depth_is_found_from_its_silhouettes_and_a_stain_is_not(tmp_path):
    scene = write_scene(tmp_path / "scene", {}, with_missed=False)
    path = scene / read_manifest(scene).background.splats
    veil = scenes._splats(can(0.03, 0.1), (0.0, 1.0, 1.0), 0.004)
    veil = replace(
        veil, opacity_logits=torch.full_like(veil.opacity_logits, -3.6)
    )  # Depth passes through it.
    stain = scenes._splats(block(0.06, 0.06, 0.0005, (0.12, -0.1, 0.001)), RED, 0.004)
    write_ply(path, concatenate([read_ply(path), veil, stain]))
    on_stain, on_glass = (project_to_picture(scene, 1, point) for point in [(0.12, -0.1, 0), (0, 0, 0.05)])
    with pytest.raises(InputError, match="bare support"):
        edit(scene, f'extract = [{{name = "stain", picture = 1, pixel = {on_stain}}}]')
    text = f'extract = [{{name = "glass", picture = 1, pixel = {on_glass}}}]'
    assert edit(scene, text)["glass"].size == pytest.approx([0.06, 0.06, 0.1], abs=0.015)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("picture = 5, pixel = [1, 1]", "no picture 5"),
        ("picture = 1, pixel = [640, 1]", "outside picture 1"),
        ("picture = 1, pixel = [1, 1]", "shows nothing"),
        ("pixel = [1, 1]", "picture with pixel"),
        ("point = [-0.1, 0.1, 0]", "bare support"),
        ("point = [-0.1, 0.1, 0.1]", "nothing is there"),
        ("point = [9, 9, 0]", "no surface there"),
        ("point = [-0.06, -0.05, 0.07]", "whole of box"),
        ("box = [[-0.15, 0.1, 0], [-0.1, 0.15, 0.1]]", "nothing stands above the support"),
    ],
)
def test_pointing_at_no_new_object_is_refused_with_the_cause(scene, without_sam, place, cause):
    before = read_manifest(scene)
    with pytest.raises(InputError, match=cause):
        edit(scene, f'extract = [{{name = "phantom", {place}}}]')
    assert read_manifest(scene) == before


def test_a_rebuild_repeats_an_extraction_or_names_it_as_lost(scene, without_sam, tmp_path):
    text = 'merge = [{objects = ["box", "can"], name = "pile"}]\n'
    text += f'extract = [{{name = "block", {AROUND_MISSED}}}]'
    edit(scene, text + '\nobjects.block = {name = "sponge", mass = 0.02}')
    earlier, robot = (
        PreviousScene(scene, read_manifest(scene), {}, []),
        Robot(model="panda", scene_from_base=np.eye(4)),
    )

    def rebuild(folder):
        manifest, _, lost = carry_over_edits(folder, read_manifest(folder), robot, earlier, True)
        return {entry.name: entry.mass.value for entry in manifest.objects}, "; ".join(lost), manifest

    masses, lost, manifest = rebuild(write_scene(tmp_path / "again"))
    assert (masses["sponge"], lost, manifest.background.collision) == (0.02, "", None)
    masses, lost, manifest = rebuild(write_scene(tmp_path / "without", with_missed=False))
    assert set(masses) == {"pile"} and "the extraction of block" in lost
    assert len(manifest.edits.reshaped) == 1
