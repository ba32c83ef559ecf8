"""Builds that take their splats from a PLY file."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import reconstruct
import simbridge
from reconstruct import InputError
from reconstruct.core.transforms import make_pose
from reconstruct.fusion.tsdf import fuse_tsdf
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.scene.splat_ply import write_ply
from reconstruct.splats.presets import QualityPreset
from reconstruct.splats.training import SplatTrainer
from reconstruct.stages.initial_splats import initialize_splats
from reconstruct.tracking.preparation import prepare_frames
from tests.reconstruct.stages import HEIGHT, INTRINSICS, WIDTH, clutter, orbit, write_scan


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("import") / "scan", clutter(), orbit(12, elevations=(45,)))


@pytest.fixture(scope="module")
def trained(scan):
    """Splats in the scan's frame that are not separated into objects, as another trainer gives them."""
    prepared = prepare_frames(reconstruct.read_scan(scan), 240)
    preset, cpu = QualityPreset(300, 30_000, 240, 1), torch.device("cpu")
    views, depth = prepared.frames.training, prepared.typical_depth
    trainer = SplatTrainer(
        initialize_splats(fuse_tsdf(views, depth, 0, cpu), views, depth, preset, cpu),
        preset,
        len(views),
        depth,
    )
    trainer.train(views, 1.0)
    return transform_splats(trainer.splats, np.linalg.inv(prepared.local_from_scan))


@pytest.mark.parametrize(
    "file_from_scan", [np.eye(4), make_pose(7.3 * Rotation.from_rotvec((2, -1, 0.5)).as_matrix(), (4, 0, -9))]
)
def test_splats_from_elsewhere_are_aligned_with_the_scan_and_separated_into_objects(
    scan, tmp_path, trained, file_from_scan
):
    write_ply(tmp_path / "theirs.ply", transform_splats(trained, file_from_scan))
    scene = simbridge.load_scene(
        reconstruct.build(scan, tmp_path / "scene", segmenter="geometry", splats=tmp_path / "theirs.ply")
    )
    frame = reconstruct.read_scan(scan)[7]
    view = scene.render(
        INTRINSICS, np.array(scene.manifest.scene_from_scan) @ frame.world_from_camera, WIDTH, HEIGHT
    )
    assert np.median(np.abs(view.depth - frame.depth)) < 0.002
    assert np.abs(view.rgb - frame.color.astype(float)).mean() < 4
    assert set(np.unique(view.ids)) == {0, 1, 2, 3} and scene.manifest.built_from.splats == "theirs.ply"


def test_splats_of_another_place_are_refused(scan, tmp_path, trained):
    other = trained.map(torch.clone)
    other.means.copy_(torch.randn(other.means.shape, generator=torch.Generator().manual_seed(0)))
    write_ply(tmp_path / "other.ply", other)
    with pytest.raises(InputError, match="do not fit the scan"):
        reconstruct.build(scan, tmp_path / "scene", segmenter="geometry", splats=tmp_path / "other.ply")
    assert not (tmp_path / "scene").exists()
