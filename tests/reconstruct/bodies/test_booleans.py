import pytest
import trimesh

from reconstruct.bodies.booleans import unite_meshes


def test_an_open_mesh_is_joined_as_its_convex_hull():
    closed = trimesh.creation.box().apply_translation((0.5, 0, 0))
    cube = trimesh.creation.box()
    opened = trimesh.Trimesh(cube.vertices, cube.faces[1:])
    assert unite_meshes([closed, opened]).volume == pytest.approx(1.5)
