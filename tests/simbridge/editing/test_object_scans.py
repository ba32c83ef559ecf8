import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import simbridge
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, make_pose, transform_points
from reconstruct.scene.reader import read_manifest, read_triangles
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.splats.observation import Observation, measure_coverage
from reconstruct.splats.resurfacing import resurface_object
from simbridge.building.carry_over import AlignedScene, carry_objects
from simbridge.editing.draft import Draft
from simbridge.editing.object_scans import apply_object_scan
from simbridge.editing.object_surfaces import sample_surface
from simbridge.editing.schema import ObjectChange
from tests.simbridge.scenes import Thing, block, can, write_scene

pytestmark = pytest.mark.slow

VOXEL, SIZE = 0.004, (0.08, 0.05, 0.06)
GRAY, RED, GREEN, BLUE = np.array([(0.6, 0.6, 0.6), (0.8, 0.2, 0.2), (0.2, 0.7, 0.3), (0.2, 0.3, 0.8)])
TURNED_OVER = make_pose(Rotation.from_euler("xz", (180, 50), degrees=True).as_matrix(), (0, 0, SIZE[2]))
UPSIDE_DOWN = make_pose(Rotation.from_euler("x", 180, degrees=True).as_matrix(), (0, 0, SIZE[2]))


def paint(points):
    """Gray, with a red spot on the front, and an underside that is half green and half blue."""
    colors = np.tile(GRAY, (len(points), 1))
    colors[np.linalg.norm(points - (0.01, -0.027, 0.036), axis=1) < 0.016] = RED
    is_under = points[:, 2] < 0.002
    colors[is_under] = np.where(points[is_under, :1] > 0, GREEN, BLUE)
    return colors


def scan(
    folder, things, sees=lambda normals: normals[:, 2] > -0.5, true_from_own=None, gains=1.0, paint=paint
):
    """Write a scene in which each thing was seen only where `sees` says so, and the rest is guessed."""
    write_scene(folder, things, table=(0.5, 0.5))
    for entry in read_manifest(folder).objects:
        surface = sample_surface(read_triangles(folder / entry.mesh), VOXEL)
        colors = (
            paint(transform_points(np.eye(4) if true_from_own is None else true_from_own, surface.points))
            * gains
        )
        seen = sees(surface.normals)
        splats = make_disc_splats(
            surface.points[seen], surface.normals[seen], colors[seen], 0.7 * surface.spacing
        )
        observation = Observation(colors, seen, np.zeros(len(seen)), np.zeros((len(seen), 0, 3)))
        write_ply(folder / entry.splats, resurface_object(splats, surface, observation))
    return Draft(folder, read_manifest(folder))


def apply(draft, second, **keys):
    apply_object_scan(draft, "thing", ObjectChange(scan=str(second.folder), **keys), Path("corrections"))


def measure_underside(draft):
    """Return the mean error of the underside's colors, and the share of it that is guessed."""
    entry = draft.entries["thing"]
    splats, surface = (
        read_ply(draft.folder / entry.splats),
        sample_surface(read_triangles(draft.folder / entry.mesh), VOXEL),
    )
    is_under = (surface.normals[:, 2] < -0.99) & (np.linalg.norm(surface.points[:, :2], axis=1) < 0.02)
    errors = np.abs(measure_coverage(splats, surface).colors - paint(surface.points))[is_under]
    return errors.mean(), measure_coverage(splats[splats.is_inferred()], surface).opacities[is_under].mean()


def test_a_can_that_was_turned_over_under_other_light_gets_its_true_underside(tmp_path):
    first = scan(tmp_path / "first", {"thing": Thing(can(0.028, SIZE[2]))})
    rebuilt = Draft(shutil.copytree(first.folder, tmp_path / "rebuilt"), first.manifest)
    others = {"a": Thing(block(0.02, 0.02, 0.02), (0.1, 0)), "b": Thing(can(0.028, SIZE[2]), (0, 0.1), 1.0)}
    scan(tmp_path / "second", others, true_from_own=invert(TURNED_OVER), gains=(0.7, 0.62, 0.55))
    error, guessed = measure_underside(first)
    assert error > 0.2 and guessed > 0.9
    (tmp_path / "fix.toml").write_text('[objects.thing]\nscan = "second"')
    edited = Draft(first.folder, simbridge.edit(first.folder, tmp_path / "fix.toml").manifest)
    error, guessed = measure_underside(edited)
    assert error < 0.04 and guessed < 0.05

    stored = (first.folder / edited.entries["thing"].splats).read_bytes()
    apply_object_scan(edited, "thing", ObjectChange(scan="second"), tmp_path / "fix.toml")
    assert (first.folder / edited.entries["thing"].splats).read_bytes() == stored
    assert not list(carry_objects(rebuilt, AlignedScene.align(rebuilt, edited.folder, edited.manifest)))
    assert measure_underside(rebuilt)[0] < 0.04


def test_a_guessed_back_takes_the_shape_that_the_second_scan_saw(tmp_path):
    short = Thing(block(0.08, 0.038, 0.06), (0, -0.006))
    shift = make_pose(None, (0, -0.006, 0))
    first = scan(tmp_path / "first", {"thing": short}, lambda n: (n[:, 1] < 0.5) & (n[:, 2] > -0.5), shift)
    mass = first.entries["thing"].mass
    apply(first, scan(tmp_path / "second", {"whole": Thing(block(*SIZE))}), scan_up=[0, 0, 1])
    entry = first.entries["thing"]
    mesh = trimesh.Trimesh(*read_triangles(first.folder / entry.mesh))
    np.testing.assert_allclose(entry.size, SIZE, atol=0.004)
    np.testing.assert_allclose(np.array(entry.scene_from_object)[:3, 3], 0, atol=0.003)
    assert mesh.is_watertight and entry.mass == mass


def test_another_object_is_refused(tmp_path):
    first = scan(tmp_path / "first", {"thing": Thing(block(*SIZE))})
    with pytest.raises(InputError, match="no object of that size"):
        apply(first, scan(tmp_path / "small", {"a": Thing(block(0.02, 0.02, 0.02))}))
    with pytest.raises(InputError, match="another shape"):
        apply(first, scan(tmp_path / "tall", {"a": Thing(can(0.015, 0.11))}), scan_up=[0, 0, 1])
    blue = scan(tmp_path / "blue", {"a": Thing(block(*SIZE))}, paint=lambda points: 0 * points + BLUE)
    with pytest.raises(InputError, match="other colors"):
        apply(first, blue, scan_up=[0, 0, 1])


def test_a_scan_that_could_show_either_of_two_sides_needs_scan_up(tmp_path):
    def paint_back(points):
        return np.where(points[:, 2:] < 0.002, GREEN, GRAY)

    # The first scan saw only the gray walls, so green may be the top or the underside.
    box = Thing(block(*SIZE))
    first = scan(tmp_path / "first", {"thing": box}, lambda n: np.abs(n[:, 2]) < 0.5, paint=paint_back)
    second = scan(tmp_path / "second", {"a": box}, true_from_own=UPSIDE_DOWN, paint=paint_back)
    with pytest.raises(InputError, match=r"several poses.*scan_up"):
        apply(first, second)
    apply(first, second, scan_up=[0, 0, -1])
    splats = read_ply(first.folder / first.entries["thing"].splats)
    is_green = (splats.sh_dc[:, 1] > splats.sh_dc[:, 0] + 1) & ~splats.is_inferred()
    assert is_green.sum() > 100 and splats.means[is_green, 2].max() < 0.01


@pytest.mark.parametrize("keys", [{"scan_object": "a"}, {"scan": "x", "scan_up": [0, 0, 0]}])
def test_keys_that_describe_no_scan_are_refused(tmp_path, keys):
    with pytest.raises(InputError, match="scan_up"):
        simbridge.edit(write_scene(tmp_path / "scene", {}), {"objects": {"thing": keys}})
