import numpy as np
import pytest
import torch

from reconstruct.core.transforms import transform_points
from reconstruct.scene.dilation import bake_dilation, read_splats_for_rendering
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.scene.splat_ply import MIP_COMMENT, declares_pixel_filter, read_ply, write_ply
from reconstruct.scene.writer import write_manifest
from simbridge import load_scene
from tests.simbridge.scenes import SCAN_EYES, Thing, block


def make_specks():
    points = np.array([(0, 0, 0), (0, 0, 3.0)])
    return make_disc_splats(points, np.tile([0.0, 0, 1], (2, 1)), np.ones((2, 3)), 1e-6)


def test_a_speck_becomes_as_wide_as_its_sharpest_view_drew_it():
    baked = bake_dilation(make_specks(), np.array([(0, 0, -1), (0, 0, 4.0)]), np.array([500, 1000.0]))
    expected = np.sqrt(0.3) * np.array([[1 / 500] * 3, [1 / 1000] * 3])
    np.testing.assert_allclose(baked.log_scales.exp(), expected, rtol=1e-4)


def test_only_a_scene_that_was_trained_with_the_dilation_is_widened(scene_of):
    scene = scene_of({"box": Thing(block(0.06, 0.06, 0.06), (0.2, -0.1), 1.0)})
    origin = scene.manifest.built_from.model_dump(exclude={"splat_filter"})  # As releases stored it.
    old = scene.manifest.model_copy(update={"built_from": type(scene.manifest.built_from)(**origin)})
    entities = EntityTable(scene.folder, old)
    (box,) = entities.of_kind("object")
    stored = read_ply(scene.folder / box.splats)
    assert torch.equal(read_splats_for_rendering(scene.entities, box).log_scales, stored.log_scales)

    points = transform_points(box.stored_pose, stored.means.numpy())
    pixel_sizes = np.linalg.norm(points[:, None] - SCAN_EYES, axis=2).min(axis=1) / 200
    added = (2 * read_splats_for_rendering(entities, box).log_scales).exp() - (2 * stored.log_scales).exp()
    np.testing.assert_allclose(added, np.tile(0.3 * pixel_sizes[:, None] ** 2, 3), rtol=1e-3)

    unchanged = scene.splats.gaussians.log_scales
    write_manifest(scene.folder, old)
    assert (load_scene(scene.folder, "cpu").splats.gaussians.log_scales > unchanged).all()


@pytest.mark.parametrize(("comment", "declared"), [(MIP_COMMENT, True), ("comment Another trainer", False)])
def test_a_header_tells_whether_splats_are_meant_for_the_pixel_filter(tmp_path, comment, declared):
    path = tmp_path / "splats.ply"
    write_ply(path, make_specks())
    path.write_bytes(path.read_bytes().replace(MIP_COMMENT.encode(), comment.encode()))
    assert declares_pixel_filter(path) == declared
