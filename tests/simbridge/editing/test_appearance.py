from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import simbridge
from cuda_kernels.contact_shading import ContactMap
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import look_at
from reconstruct.scene.contact_images import write_contact
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Robot, UnseenSurface
from reconstruct.scene.reader import read_manifest
from simbridge.editing.draft import Draft
from simbridge.editing.robot_colors import change_appearance
from simbridge.editing.schema import ObjectValues, RobotChange
from simbridge.editing.values import apply_values, rename_object
from simbridge.rendering.robot_meshes import load_link_meshes, paint_link
from simbridge.rendering.scene_splats import load_scene_splats
from simbridge.rendering.visual_randomization import DISTRACTOR_SHAPES, make_randomizable_splats
from simbridge.robots.model import PANDA
from tests.simbridge.scenes import INTRINSICS, Thing, block, write_scene


@pytest.fixture
def draft(tmp_path):
    folder = write_scene(tmp_path / "scene", {"box": Thing(block(0.06, 0.04, 0.08), (-0.15, 0), 0.3)})
    robot = Robot(model="panda", scene_from_base=np.eye(4))
    return Draft(folder, read_manifest(folder).model_copy(update={"robot": robot}))


@pytest.mark.slow
def test_colors_are_set_for_the_robot_a_material_or_a_link_and_dark_parts_stay_dark(draft):
    baked = load_link_meshes(PANDA)

    def list_colors(link, **change):
        change_appearance(draft, RobotChange(**change))
        colors = paint_link(baked, draft.manifest.robot, link).get_corners().colors
        return set(map(tuple, np.rint(255 * colors.reshape(-1, 3)).tolist()))

    assert list_colors("panda_link3", color="#2050c0") == {(32, 80, 192), (64, 64, 64)}
    assert list_colors("panda_link3", colors={"#404040": [0, 0.2, 0]}) == {(32, 80, 192), (0, 51, 0)}
    assert list_colors("panda_link3", colors={"panda_link3": "#ff0000"}) == {(255, 0, 0), (0, 51, 0)}
    assert list_colors("panda_link4") == {(32, 80, 192), (0, 51, 0)}
    assert list_colors("panda_link3", reset_appearance=True) == {(255, 255, 255), (64, 64, 64)}
    with pytest.raises(InputError, match="panda_link3"):
        list_colors("panda_link3", colors={"panda_lnk3": "#ff0000"})


@pytest.mark.parametrize("fixed", [False, True])
def test_contact_shading_survives_a_renaming_and_fixing(draft, fixed):
    def render():
        splats = load_scene_splats(draft.folder, draft.manifest, torch.device("cpu"))
        poses = np.array([[np.eye(4), pose]])
        camera = np.array([[80, 0, 39.5], [0, 80, 29.5], [0, 0, 1]]), look_at((-0.15, -0.1, 0.4), pose[:3, 3])
        return splats.render(*camera, 80, 60, poses, fixed=True).rgb[0].astype(float)

    pose = np.array(draft.entries["box"].scene_from_object)
    plain, contact = render(), ContactMap(np.full((16, 16, 3), 64, np.uint8), 0.01, pose)
    draft.put(write_contact(draft.folder, draft.entries["box"], contact), fixed=fixed)
    rename_object(draft, "box", "crate")
    assert "objects/crate/contact.png" in draft.manifest.files()
    ratios = (render() + 1) / (plain + 1)
    assert 0.1 < (ratios < 0.75).mean() < 0.2 and np.median(ratios[ratios < 0.75]) < 0.53
    assert ratios[26, 40] == pytest.approx(1, abs=0.05) == ratios[2, 2]
    splats = load_scene_splats(draft.folder, draft.manifest, torch.device("cpu"))
    separate = make_randomizable_splats(
        splats, {}, EntityTable(draft.folder, draft.manifest, {}, len(DISTRACTOR_SHAPES))
    )
    assert list(separate.contacts) == separate.carriers == [1]


def test_an_object_that_a_correction_turns_keeps_the_heading_in_which_it_was_lit(draft):
    draft.put(draft.entries["box"].model_copy(update={"unseen": UnseenSurface(share=0.1)}))
    for degrees in (90, 120):
        apply_values(draft, draft.entries["box"], ObjectValues(yaw_degrees=degrees))
    assert draft.entries["box"].turned_rad == pytest.approx(np.radians(120) - 0.3)


@pytest.mark.slow
def test_an_added_mesh_is_drawn_with_its_fine_print_also_after_a_renaming(draft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    box, stripes = trimesh.creation.box([0.04] * 3), np.zeros((64, 64, 3), np.uint8)
    stripes[:, np.arange(64) // 4 % 2 == 0] = 255  # Each is 2.5 mm wide.
    box.visual = trimesh.visual.TextureVisuals(0.5 + 25 * box.vertices[:, :2], image=Image.fromarray(stripes))
    box.apply_translation((1, 2, 3)).export("die.obj")
    monkeypatch.setattr("reconstruct.assets.mesh_files.MAX_TEXTURED_TRIANGLES", 20_000)
    simbridge.edit(draft.folder, {"add": [{"name": "die", "mesh": "die.obj", "position": [0.1, 0]}]})
    scene = simbridge.edit(draft.folder, {"objects": {"die": {"name": "dice"}}})
    assert Path(scene.manifest.objects[1].visual).parent.name == "dice"
    view = scene.render(INTRINSICS, look_at((0.1, 0, 0.12), (0.1, 0, 0), (0, 1, 0)), 160, 120)
    assert (view.ids == 2).sum() == pytest.approx(100**2, rel=0.03)
    levels = view.rgb[60, 32:128, 0] / view.rgb[60, 32:128, 0].max()
    assert ((levels < 0.35) | (levels > 0.85)).mean() > 0.7 and 0.3 < (levels < 0.5).mean() < 0.6
