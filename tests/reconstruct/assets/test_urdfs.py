from contextlib import closing

import numpy as np
import pytest
import trimesh
from PIL import Image

from reconstruct import InputError
from reconstruct.assets.mesh_files import get_vertex_colors, read_link_meshes, read_meshes
from reconstruct.assets.mesh_repair import close_scan_holes, simplify_large_model
from reconstruct.assets.urdf_import import import_urdf
from reconstruct.physics.bullet import Client
from reconstruct.scene.urdf import read_urdf
from tests.simbridge.models import joint, link, write_arm, write_urdf

CUBE = (0.1, 0.1, 0.1)


def test_a_copy_moves_in_pybullet_as_the_tree_says(tmp_path):
    tree = read_urdf(write_arm(tmp_path).with_suffix(".urdf"))
    import_urdf(tree, tmp_path / "copy" / "arm.urdf", ())
    given = dict(zip(tree.free_joints, np.random.default_rng(0).uniform(-0.15, 0.15, 7), strict=True))
    with closing(Client.connect()) as client:
        body = client.load_urdf(tmp_path / "copy" / "arm.urdf", np.eye(4), fixed=True)
        joints, links = client.get_joint_indices(body), client.get_link_indices(body)
        for name, position in tree.complete_positions(given).items():
            client.reset_joints(body, [joints[name]], [position])
        poses = client.get_link_poses(body, [links[name] for name in list(tree.links)[1:]])
    assert tree.complete_positions(given)["other_jaw"] == -given["jaw"]
    assert poses == pytest.approx(np.array(list(tree.base_from_links(given).values())[1:]), abs=1e-6)
    assert get_vertex_colors(read_link_meshes(read_urdf(tmp_path / "copy" / "arm.urdf"), "base")[0])[
        0
    ] == pytest.approx((0.1, 0.8, 0.2), abs=0.01)


@pytest.mark.parametrize(
    "name", ["package://my_arm/meshes/a b.stl", "../meshes/a b.stl", "..\\meshes\\a b.stl"]
)
def test_meshes_are_found_and_scaled_however_they_are_named(tmp_path, name):
    (tmp_path / "meshes").mkdir()
    trimesh.creation.box((10, 20, 30)).export(tmp_path / "meshes" / "a b.stl")
    file = f'<mesh filename="{name}" scale="0.001 0.001 0.001"/>'
    shape = f'<link name="a"><visual><geometry>{file}</geometry></visual></link>'
    (mesh,) = read_link_meshes(read_urdf(write_urdf(tmp_path / "urdf" / "a.urdf", shape)), "a")
    assert mesh.extents == pytest.approx((0.01, 0.02, 0.03))


@pytest.mark.parametrize("package", ["src/arms", "src/arms-main", "src/vendor/ros/arms"])
def test_a_package_is_found_far_above_the_urdf_or_elsewhere_in_its_workspace(tmp_path, package):
    (tmp_path / package / "gen" / "meshes").mkdir(parents=True)
    trimesh.creation.box(CUBE).export(tmp_path / package / "gen" / "meshes" / "a.stl")
    shape = '<visual><geometry><mesh filename="package://arms/gen/meshes/a.stl"/></geometry></visual>'
    home = tmp_path / package.replace("vendor/ros/arms", "mine") / "a" / "b" / "c" / "d" / "urdf"
    (mesh,) = read_link_meshes(read_urdf(write_urdf(home / "a.urdf", f'<link name="a">{shape}</link>')), "a")
    assert mesh.extents == pytest.approx(CUBE)


def test_a_mesh_past_the_limits_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "huge.obj").open("wb") as file:
        file.truncate(600_000_000)
    with pytest.raises(InputError, match="600 MB, and the limit for a mesh is 500 MB"):
        read_meshes(tmp_path / "huge.obj")
    (tmp_path / "huge.ply").write_text("ply\nformat ascii 1.0\nelement face 20000000\nend_header\n")
    with pytest.raises(InputError, match="20,000,000 triangles, and the limit for a mesh is 10,000,000"):
        read_meshes(tmp_path / "huge.ply")


@pytest.mark.slow
@pytest.mark.parametrize("closed", [True, False])
def test_a_large_stl_is_simplified_without_tearing(tmp_path, closed):
    ring = trimesh.creation.torus(0.04, 0.015, 300, 170)
    ring.update_faces(np.arange(len(ring.faces)) >= (0 if closed else 1))
    ring.export(tmp_path / "ring.stl")
    (mesh,) = simplify_large_model(read_meshes(tmp_path / "ring.stl"), "ring")
    assert len(mesh.faces) <= 30_000 and mesh.area == pytest.approx(ring.area, rel=0.01)
    assert (mesh.body_count, mesh.is_volume) == (1, closed)


def test_the_mouth_of_a_bowl_is_not_taken_for_a_hole():
    bowl = trimesh.creation.icosphere(3, 0.05)
    bowl.update_faces(bowl.triangles_center[:, 2] < 0)
    assert close_scan_holes(bowl) is bowl


@pytest.mark.parametrize("suffix", ["glb", "obj"])
def test_a_texture_becomes_colours_even_on_large_faces(tmp_path, suffix):
    box, picture = trimesh.creation.box(CUBE), np.zeros((16, 16, 3), np.uint8)
    picture[:, :8, 0] = picture[:, 8:, 2] = 255
    box.visual = trimesh.visual.TextureVisuals(0.5 + 9 * box.vertices[:, :2], image=Image.fromarray(picture))
    box.export(tmp_path / f"box.{suffix}")
    (mesh,) = read_meshes(tmp_path / f"box.{suffix}")
    clear = np.abs(mesh.vertices[:, 0]) > 0.01
    assert (
        clear.sum() > 100
        and (get_vertex_colors(mesh)[clear].argmax(axis=1) == 2 * (mesh.vertices[clear, 0] > 0)).all()
    )


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        (["<link"], "not valid XML"),
        ([], "one tree"),
        ([link("a"), link("b")], "one tree"),
        ([link("a"), link("b"), joint("j", "floating", "a", "b", CUBE)], "is floating"),
        ([link("a"), link("b"), joint("j", "revolute", "a", "b", ("1", "x", "3"))], 'xyz="1 x 3"'),
        (
            [link("a"), link("b"), joint("j", "revolute", "a", "b", CUBE, more='<mimic joint="j"/>')],
            "mimics no free joint",
        ),
        (['<xacro:include xmlns:xacro="http://www.ros.org/wiki/xacro"/>'], "Expand it"),
        (
            ['<link name="a"><visual><geometry><mesh filename="lost.stl"/></geometry></visual></link>'],
            "lost.stl",
        ),
    ],
)
def test_a_broken_urdf_is_refused_by_its_fault(tmp_path, elements, message):
    with pytest.raises(InputError, match=message):
        read_link_meshes(read_urdf(write_urdf(tmp_path / "a.urdf", *elements)), "a")
