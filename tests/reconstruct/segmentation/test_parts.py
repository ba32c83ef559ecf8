import numpy as np
import pytest
import torch

from reconstruct import read_scan
from reconstruct.config import BuildConfig
from reconstruct.fusion.visibility import FreeSpace
from reconstruct.segmentation.candidates import find_candidates
from reconstruct.segmentation.lifting import MaskVotes, lift_masks
from reconstruct.segmentation.parts import join_parts
from reconstruct.stages.fusion import fuse_scan
from simbridge.demo.tabletop import make_tabletop, write_scan

pytestmark = pytest.mark.slow


def test_a_base_that_the_masks_set_apart_joins_its_bowl(tmp_path):
    write_scan(make_tabletop(), tmp_path, frames=16, width=320, height=240)
    config = BuildConfig(tmp_path, tmp_path / "scene", "draft")
    fusion = fuse_scan(read_scan(tmp_path), config, torch.device("cpu"))
    surface = fusion.analyze_surface()
    free_space = FreeSpace(fusion.frames.training, surface.margin)
    candidates = find_candidates(surface)
    votes = MaskVotes(surface, candidates.mask, [])
    labels = lift_masks(surface, candidates, votes, free_space)
    labels = join_parts(surface, labels, votes, free_space, trust_masks=False)
    bowl = max(set(labels) - {-1}, key=lambda label: np.ptp(surface.vertices[labels == label, 0]))

    is_floor_or_underside = (surface.normals[:, 2] < 0) | (surface.normals[:, 2] > 0.95)
    base = (labels == bowl) & (surface.vertices[:, 2] < 0.02) & is_floor_or_underside
    labels[base] = labels.max() + 1
    joined = join_parts(surface, labels, votes, free_space, trust_masks=False)

    assert set(joined[base]) == {bowl}
    assert len(set(joined) - {-1}) == 4
