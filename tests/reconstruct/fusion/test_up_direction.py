import numpy as np
import pytest
import torch

from reconstruct.config import BuildConfig
from reconstruct.core.transforms import look_at, rotation_about_z
from reconstruct.scans.formats import read_scan
from reconstruct.stages.fusion import fuse_scan
from tests.reconstruct.stages import GREY, SCAN_FROM_STAGE, block, orbit, table, write_scan

pytestmark = pytest.mark.slow


def fuse_folder(folder):
    return fuse_scan(read_scan(folder), BuildConfig(folder, folder / "scene", "draft"), torch.device("cpu"))


@pytest.mark.parametrize("roll", [0, 90, 180])
def test_the_table_is_the_support_however_the_camera_is_held(tmp_path, roll):
    things = [*table(), block((0.1, 0.06, 0.1))]
    ground = fuse_folder(write_scan(tmp_path / "scan", things, orbit(8, 0.9, roll=np.radians(roll))))
    assert (ground.scene_from_scan @ SCAN_FROM_STAGE)[2] == pytest.approx((0, 0, 1, 0), abs=0.002)
    assert ground.warnings == []


def test_a_sweep_of_a_room_finds_the_floor_and_warns(tmp_path):
    room = [block((4, 4, 2.5), color=GREY), block((0.5, 0.5, 0.9), (1.5, 1, 0))]
    eye = np.array([0, 0, 1.3])
    poses = [
        look_at(eye + 0.3 * rotation_about_z(a)[0], eye + rotation_about_z(a)[0] - (0, 0, 0.4))
        for a in np.arange(0, 6.2, 0.4)
    ]
    ground = fuse_folder(write_scan(tmp_path / "scan", room, poses))
    assert (ground.scene_from_scan @ SCAN_FROM_STAGE)[2] == pytest.approx((0, 0, 1, 0), abs=0.01)
    assert any("no one clear support" in warning.text for warning in ground.warnings)
