import numpy as np
import pytest
import trimesh
from PIL import Image

from reconstruct.assets.mesh_baking import bake_mesh, find_materials
from reconstruct.assets.mesh_files import get_vertex_colors, read_link_meshes
from reconstruct.assets.mesh_levels import compute_face_normals
from reconstruct.assets.mesh_textures import bake_texture
from reconstruct.assets.mjcf import read_mjcf


def bake(*parts):
    positions = np.concatenate([mesh.triangles for mesh, _ in parts])
    colors = np.concatenate([np.full_like(mesh.triangles, gray) for mesh, gray in parts])
    return bake_mesh(positions, colors, find_materials(positions, colors), 0.5)


def test_a_cylinder_is_smooth_around_its_side_and_keeps_its_creases():
    corners = bake((trimesh.creation.cylinder(0.03, 0.1, sections=16), 0.8)).get_corners()
    on_cap = np.ptp(corners.positions[..., 2], axis=1) == 0
    assert len(on_cap) == 64 and corners.openness.min() > 0.9
    assert np.abs(corners.normals[on_cap, :, 2]) == pytest.approx(1, abs=0.01)
    assert corners.normals[~on_cap] == pytest.approx(corners.positions[~on_cap] * (1, 1, 0) / 0.03, abs=0.02)


def test_an_open_bowl_shows_its_inside_which_is_darker():
    bowl = trimesh.creation.icosphere(2, 0.05)
    bowl.update_faces(bowl.triangles_center[:, 2] < 0.02)
    corners = bake((bowl, 0.8)).get_corners()
    inside = (compute_face_normals(corners.positions)[0] * corners.positions[:, 0]).sum(axis=1) < 0
    assert inside.sum() == (~inside).sum() == len(bowl.faces)
    assert corners.openness[inside].mean() < 0.5 < 0.9 < corners.openness[~inside].mean()


def test_coarse_levels_keep_the_shape_and_lose_what_lies_under_a_cover():
    mesh = bake((trimesh.creation.icosphere(4, 0.05), 0.2), (trimesh.creation.icosphere(3, 0.0497), 0.9))
    coarse = mesh.get_corners(0.008)
    assert len(coarse.positions) < len(mesh.get_corners().positions) / 3
    assert coarse.colors == pytest.approx(0.2, abs=0.01)
    assert np.linalg.norm(coarse.positions, axis=2) == pytest.approx(0.05, abs=0.002)
    assert compute_face_normals(coarse.positions)[1].sum() == pytest.approx(4 * np.pi * 0.05**2, rel=0.03)


def test_a_small_print_on_a_large_face_is_kept_and_the_mesh_stays_closed():
    box, image = trimesh.creation.box((0.2, 0.2, 0.2)), np.full((256, 256, 3), 255, np.uint8)
    image[30:42, 200:212] = 0
    vertices, faces, colors = bake_texture(
        box.vertices, box.faces, 0.5 + 5 * box.vertices[:, :2], image, 8000
    )
    mesh = trimesh.Trimesh(vertices, faces)
    assert mesh.is_volume and mesh.volume == pytest.approx(0.008) and len(faces) < 9000
    dark = vertices[colors[:, 0] < 0.5, :2]
    assert [dark.min(axis=0), dark.max(axis=0)] == pytest.approx(
        np.array([(200 - 128, 128 - 42), (212 - 128, 128 - 30)]) / 1280, abs=0.001
    )


def test_a_textured_mjcf_mesh_keeps_its_pattern(tmp_path):
    box, image = trimesh.creation.box((0.1, 0.2, 0.3)), np.zeros((16, 16, 3), np.uint8)
    image[:8, :, 0] = image[8:, :, 2] = 255
    box.visual = trimesh.visual.TextureVisuals(0.5 + 3 * box.vertices[:, 1:], image=Image.fromarray(image))
    box.export(tmp_path / "box.obj")
    Image.fromarray(image).save(tmp_path / "print.png")
    (tmp_path / "arm.xml").write_text(
        '<mujoco><asset><texture name="print" type="2d" file="print.png"/><mesh file="box.obj"/>'
        '<material name="paint" texture="print"/></asset><worldbody><body name="link"><joint range="-9 9"/>'
        '<geom type="mesh" mesh="box" material="paint"/></body></worldbody></mujoco>'
    )
    (mesh,) = read_link_meshes(read_mjcf(tmp_path / "arm.xml")[0], "link")
    heights, channels = mesh.vertices[:, 2], get_vertex_colors(mesh).argmax(axis=1)
    assert set(channels[heights > 0.01]) == {0} and set(channels[heights < -0.01]) == {2}
