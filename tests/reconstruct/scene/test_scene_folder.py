import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pybullet
import pytest
import trimesh
from numpy.testing import assert_allclose
from pybullet_utils.bullet_client import BulletClient

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.scene.manifest import Manifest, Provenance, Support, Workspace
from reconstruct.scene.reader import read_convex_pieces, read_manifest
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody, write_background, write_manifest, write_object

# Two posts with a gap between them, which one convex hull would fill.
POSTS = [trimesh.creation.box((0.02, 0.04, 0.1)).apply_translation((x, 0, 0.05)) for x in (-0.04, 0.04)]


def triangles(mesh):
    return Triangles(mesh.vertices, mesh.faces)


@pytest.fixture
def manifest(tmp_path):
    """That of a scene written to `tmp_path`."""
    splats = make_disc_splats(np.eye(3), np.eye(3), np.eye(3), 0.01)
    body = RigidBody(
        scene_from_object=make_pose(rotation_about_z(0.3), (0.1, 0.2, 0)),
        mesh=triangles(trimesh.util.concatenate(POSTS)),
        convex_pieces=[triangles(post) for post in POSTS],
        mass=np.float64(0.25),
        center_of_mass=np.array([0, 0, 0.05]),
        inertia=np.diag([2e-4, 6e-4, 5e-4]),
        friction=0.6,
        restitution=0.1,
    )
    contact = {"friction": {"value": 0.8}, "restitution": {"value": 0.1}}
    manifest = Manifest(
        scene_from_scan=np.eye(4),
        background=write_background(tmp_path, splats, (0.5, 0.5, 0.5), triangles(POSTS[0])),
        supports=[Support(name="table", scene_from_support=np.eye(4), size=[1, 1, 0.05], **contact)],
        objects=[write_object(tmp_path, name, body, splats) for name in ("gate", "twin")],
        workspace=Workspace(low=[-0.2, -0.2, 0], high=[0.2, 0.2, 0.2]),
        built_from=Provenance(
            scan_name="café",
            scan_format="tum",
            frames=9,
            simbridge_version="0",
            quality="draft",
            device="cpu",
            hold_out=False,
            voxel_size_m=0.004,
        ),
    )
    write_manifest(tmp_path, manifest)
    return manifest


def edit(folder, place, value):
    fields = json.loads((folder / "scene.json").read_bytes())
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
    reduce(getitem, parents, fields)[last] = value
    (folder / "scene.json").write_text(json.dumps(fields))


def test_a_moved_scene_reads_as_it_was_written(tmp_path, tmp_path_factory, manifest):
    moved = tmp_path.rename(tmp_path_factory.mktemp("elsewhere") / "scene")
    assert read_manifest(moved) == manifest
    assert not any(bytes(tmp_path) in path.read_bytes() for path in moved.rglob("*.*"))


def test_the_mesh_and_the_pieces_keep_their_shape(tmp_path, manifest):
    gate = manifest.objects[0]
    assert_allclose(gate.size, (0.1, 0.04, 0.1))
    for name in (gate.mesh, gate.collision):
        mesh = trimesh.load(tmp_path / name, force="mesh")
        assert mesh.is_volume and mesh.volume == pytest.approx(2 * POSTS[0].volume)
    assert_allclose(read_convex_pieces(tmp_path / gate.collision), [post.vertices for post in POSTS])


def test_the_urdf_loads_in_plain_pybullet_with_its_values_and_its_gap(tmp_path, manifest):
    client = BulletClient(pybullet.DIRECT)
    flags = pybullet.URDF_USE_INERTIA_FROM_FILE
    body = client.loadURDF(str(tmp_path / manifest.objects[0].urdf), flags=flags)
    mass, friction, inertia, centre, _, restitution = client.getDynamicsInfo(body, -1)[:6]
    assert_allclose([mass, friction, restitution, *inertia], [0.25, 0.6, 0.1, 2e-4, 6e-4, 5e-4])
    assert_allclose(centre, (0, 0, 0.05))
    hits = [client.rayTest((x, 0, 1), (x, 0, -1))[0][0] for x in (-0.04, 0, 0.04)]
    assert hits == [body, -1, body]


def test_fields_that_a_later_release_adds_are_ignored(tmp_path, manifest):
    edit(tmp_path, "objects.0.colour", "red")
    assert read_manifest(tmp_path) == manifest


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("format_version", 2, "format_version 2.*upgrade"),
        ("scene_from_scan", np.diag([2, 2, 2, 1]).tolist(), "scene_from_scan: must be a 4x4 rigid"),
        ("objects.0.scene_from_object", [[1], [1, 0]], "objects.0.scene_from_object: must be"),
        ("objects.0.mass.value", float("nan"), "objects.0.mass.value: .*finite"),
        ("objects.0.mass.source", "guessed", "objects.0.mass.source: .*'assumed'"),
        ("objects.0.size", [1, 2], "objects.0.size"),
        ("objects.1.name", "gate", "json: objects need different names"),
        ("objects.0.mesh", "../mesh.obj", "inside the scene folder"),
        ("objects.0.mesh", "/mesh.obj", "inside the scene folder"),
        ("objects.0.mesh", "C:\\mesh.obj", "inside the scene folder"),
        ("objects.0.urdf", "lost.urdf", "lost.urdf is missing"),
        ("supports", [], "supports"),
    ],
)
def test_a_wrong_field_is_refused_by_its_place(tmp_path, manifest, place, value, message):
    edit(tmp_path, place, value)
    with pytest.raises(InputError, match=message):
        read_manifest(tmp_path)


def test_what_is_no_scene_is_refused(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        read_manifest(tmp_path / "absent")
    with pytest.raises(InputError, match=r"has no scene\.json"):
        read_manifest(tmp_path)
    for data, message in (
        (b"{", "not valid JSON"),
        (b"\xff", "not valid JSON"),
        (b"[]", "no format_version"),
    ):
        (tmp_path / "scene.json").write_bytes(data)
        with pytest.raises(InputError, match=message):
            read_manifest(tmp_path)


@pytest.mark.parametrize(
    "text", ["", "v 0 0 0\n", "o a\nv 0 0 0\n", *(f"o a\n{4 * line}" for line in ("v 0 0\n", "v 0 0 nan\n"))]
)
def test_a_damaged_collision_file_is_refused_by_name(tmp_path, text):
    (tmp_path / "collision.obj").write_text(text)
    with pytest.raises(InputError, match=r"collision\.obj"):
        read_convex_pieces(tmp_path / "collision.obj")


def test_the_reference_names_every_field():
    reference = (Path(__file__).parents[3] / "docs" / "scene-format.md").read_text()
    schema = Manifest.model_json_schema()
    fields = {name for record in (schema, *schema["$defs"].values()) for name in record["properties"]}
    assert fields - set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", reference)))) == set()
