"""A whole build of a real scan, in which three objects touch on a round stool."""

import numpy as np
import pytest

import reconstruct
import simbridge
from reconstruct.physics.settling import find_penetrations, measure_drifts


@pytest.fixture(scope="module")
def stool(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stool") / "scene"
    return simbridge.load_scene(reconstruct.build(real_data / "scans" / "stool", folder, "draft"), "cpu")


def test_the_box_and_both_tape_rolls_are_bodies_at_rest(stool):
    manifest = stool.manifest
    assert (manifest.built_from.segmenter, manifest.fixtures) == ("sam2", [])
    widths = np.array([entry.size[:2] for entry in manifest.objects])
    assert widths == pytest.approx(np.array([(0.15, 0.15), (0.067, 0.067), (0.067, 0.067)]), abs=0.01)
    assert max(measure_drifts(stool.folder, manifest, 10)) < 0.002
    assert max((depth for *_, depth in find_penetrations(stool.folder, manifest)), default=0) < 0.001
    assert manifest.supports[0].outline is not None


def test_held_out_views_keep_their_quality(stool):
    assert stool.manifest.quality.psnr_db > 22


def test_the_expert_lifts_a_tape_roll(stool):
    results = simbridge.evaluate(stool, "lift", ["expert"], episodes=4, target="object_2")
    assert sum(episode.success for episode in results.episodes) >= 3
