import json

import numpy as np
import pytest
import torch

from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.stage_cache import StageCache
from reconstruct.scene.manifest import Workspace
from reconstruct.scene.triangles import Triangles
from reconstruct.segmentation.instances import Segmentation

RESULT = {
    3: (torch.arange(3.0), np.float32(0.1), None, ["a warning"]),
    4: [SurfacePoints(np.eye(3), -np.eye(3), 0.1), Triangles(np.eye(3), np.zeros((1, 3), int))],
    5: Workspace(low=[0, 0, 0], high=[0.1, 1 / 3, 1]),
}


def test_a_result_comes_back_as_it_was_until_the_key_changes(tmp_path):
    StageCache(tmp_path, "one").run("stage", lambda: RESULT)
    assert repr(StageCache(tmp_path, "one").run("stage", pytest.fail)) == repr(RESULT)
    assert StageCache(tmp_path, "two").run("stage", lambda: 7) == 7
    assert [path.name for path in tmp_path.iterdir()] == ["two"]


def test_a_provisional_result_and_what_follows_from_it_are_not_taken_for_final_ones(tmp_path):
    def build(segment, complete):
        cache = StageCache(tmp_path, "key")
        return cache.run("first", segment), cache.run("second", complete)

    fallback = Segmentation(
        "geometry", [], np.zeros(0, bool), [BuildWarning("segmenter_fallback", "No SAM.")]
    )
    build(lambda: fallback, lambda: 0)
    assert build(lambda: fallback, pytest.fail)[1] == 0
    assert build(lambda: 1, lambda: 1) == (1, 1)
    assert build(pytest.fail, pytest.fail) == (1, 1)


def test_a_result_that_is_damaged_or_not_ours_is_worked_out_again(tmp_path, caplog):
    stages, path = StageCache(tmp_path, "key"), tmp_path / "key" / "stage.npz"
    stages.run("stage", lambda: RESULT)
    path.write_bytes(path.read_bytes()[:200])
    assert stages.run("stage", lambda: 1) == 1
    np.savez(path, tree=np.frombuffer(json.dumps(["pathlib:Path", ["x"]]).encode(), np.uint8))
    assert stages.run("stage", lambda: 2) == 2
    assert "not a type that a build stores" in caplog.text


def test_a_result_from_before_its_class_gained_a_field_is_worked_out_again(tmp_path):
    tree = ["reconstruct.core.surface_points:SurfacePoints", [None, None, 0.1]]
    (tmp_path / "key").mkdir()
    np.savez(tmp_path / "key" / "stage.npz", tree=np.frombuffer(json.dumps(tree).encode(), np.uint8))
    assert StageCache(tmp_path, "key").run("stage", lambda: 1) == 1
