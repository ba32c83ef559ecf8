"""Register a scan's color to its depth: sample frames, estimate each sensor's color camera, and apply it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.progress import track
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.scan import MAX_FEW_VIEWS, Scan
from reconstruct.scans.validation import sample_indices
from reconstruct.tracking.color_registration.camera_model import CameraMotion, ColorCamera, estimate_motions
from reconstruct.tracking.color_registration.correction import (
    Convention,
    Correction,
    Registration,
    choose_convention,
    choose_convention_without_poses,
)
from reconstruct.tracking.color_registration.estimation import (
    Fold,
    estimate_across_frames,
    estimate_within_frame,
    is_unregistered,
    polish_camera,
    score_camera,
)
from reconstruct.tracking.color_registration.samples import (
    FramePair,
    FrameSample,
    choose_pairs,
    make_pairs,
    make_sample,
)

ANCHORS_PER_FOLD = 6
MISMATCH_MESSAGE = (
    "do not match the photos under any calibration of the color camera. "
    "Check that each photo belongs to its depth image, and that neither is mirrored or turned."
)


class RegisteredScan(NamedTuple):
    scan: Scan  # Its frames' depth and color share one camera, and its warnings say what was corrected.
    registration: Registration | None  # The largest correction. None if the stated calibration was kept.


class _Estimate(NamedTuple):
    frames: list[int]  # Every frame that the camera applies to, sampled or not.
    camera: ColorCamera


def register_color(scan: Scan, typical_depth: float) -> RegisteredScan:
    """Correct the scan's color calibration where the frames clearly show that it is wrong.

    Held-out frames are corrected, but give no evidence. Without poses, no time lag is estimated. Photos that
    plainly do not match their depth raise `InputError`, unless the user gave `--pairs stated`.
    """
    evidence = _Evidence(scan, typical_depth)
    sensors = track(_group_by_sensor(scan), "Checking color against depth")
    estimates = [estimate for frames in sensors for estimate in evidence.estimate(frames)]
    if not estimates:
        if not is_unregistered(evidence.samples):
            return RegisteredScan(scan, None)
        if scan.trusts_pairs:
            warning = BuildWarning("color_registration", f"The outlines in the depth {MISMATCH_MESSAGE}")
            return RegisteredScan(scan.with_warnings(warning), None)
        raise InputError(
            f"The outlines in the depth of {scan.path} {MISMATCH_MESSAGE} "
            "If they are right, give --pairs stated."
        )
    convention = evidence.choose_convention(estimates)
    corrections = [evidence.polish(estimate, convention) for estimate in estimates]

    stored, warnings = list(scan.stored), []
    for (frames, _), correction in zip(estimates, corrections, strict=True):
        for index in frames:
            stored[index] = correction.apply(stored[index], evidence.motions[index])
        text = correction.describe(_name_photos(frames, len(scan)))
        warnings.append(BuildWarning("color_registration", text))
    largest = max(corrections, key=lambda correction: correction.displacement_px)
    return RegisteredScan(replace(scan, stored=stored).with_warnings(*warnings), largest.summarize())


def _group_by_sensor(scan: Scan) -> list[list[int]]:
    """Group frames by their stated optics, or by image size if autofocus makes the optics vary."""
    by_optics, by_size = defaultdict(list), defaultdict(list)
    for index, frame in enumerate(scan.stored):
        by_optics[frame.color_optics, frame.depth_optics].append(index)
        by_size[frame.color_optics.size, frame.depth_optics.size].append(index)
    return list((by_optics if len(by_optics) <= MAX_FEW_VIEWS else by_size).values())


def _name_photos(frames: Sequence[int], total: int) -> str:
    if len(frames) == total:
        return "Color"
    if len(frames) == 1:
        return f"The color of frame {frames[0]}"
    return f"The color of {len(frames)} frames from frame {frames[0]} on"


class _Evidence:
    """Samples a scan's frames and frame pairs, and estimates color cameras from them."""

    def __init__(self, scan: Scan, typical_depth: float) -> None:
        self._scan, self._typical_depth, self._poses = scan, typical_depth, scan.poses
        self._usable = set(scan.color_frames) - set(scan.held_out)
        self._samples: dict[int, FrameSample] = {}
        self._pairs: list[tuple[int, int]] = []
        self.motions = [CameraMotion()] * len(scan)
        if self._poses is not None and not scan.has_few_views:
            timestamps = np.array([frame.timestamp for frame in scan.stored])
            self.motions = estimate_motions(self._poses, timestamps, typical_depth)

    @property
    def samples(self) -> list[FrameSample]:
        return list(self._samples.values())

    def estimate(self, frames: list[int]) -> list[_Estimate]:
        """Estimate the color cameras of one sensor's frames. Keep those that beat the scan's calibration."""
        usable = self._usable.intersection(frames)
        groups = [group for group in self._scan.viewpoints if not usable.isdisjoint(group)]
        viewpoints = {min(usable.intersection(group)): group for group in groups}
        evidence_frames = sorted(viewpoints)
        folds = [self._sample_fold(evidence_frames[parity::2]) for parity in (0, 1)]
        shared = estimate_across_frames(*folds) if len(evidence_frames) > 1 else None
        if not self._scan.has_few_views and len(evidence_frames) > 1:
            return [] if shared is None else [_Estimate(frames, shared)]

        # The cameras of a rig may state the same optics and still differ from each other.
        estimates, sharing = [], set(frames)
        for index, group in viewpoints.items():
            sample = self._samples[index]
            current = ColorCamera()
            if shared is not None and not score_camera(shared, [sample]) < score_camera(current, [sample]):
                current = shared
            own = estimate_within_frame(sample, current)
            if own is not None:
                estimates.append(_Estimate([frame for frame in group if frame in frames], own))
            if own is not None or current is not shared:
                sharing.difference_update(group)
        if shared is not None and sharing.intersection(evidence_frames):
            estimates.append(_Estimate(sorted(sharing), shared))
        return estimates

    def choose_convention(self, estimates: Sequence[_Estimate]) -> Convention:
        cameras = dict.fromkeys(self._samples, ColorCamera())
        for frames, camera in estimates:
            cameras.update(dict.fromkeys(frames, camera))
        if self._poses is None:
            return choose_convention_without_poses(self._scan, self._samples, cameras, self._typical_depth)
        sampled_frames = sorted(self._samples)
        pairs = choose_pairs(sampled_frames, sampled_frames, self._poses, self._typical_depth)
        return choose_convention(self._samples, cameras, pairs, self._poses)

    def polish(self, estimate: _Estimate, convention: Convention) -> Correction:
        """Refit an estimated color camera to all its samples, and return the correction for its frames."""
        stated = [self._samples[index] for index in estimate.frames if index in self._samples]
        depth_zoom, camera = convention.split(estimate.camera)
        samples = {sample.index: sample.with_depth_zoom(depth_zoom) for sample in stated}
        camera = polish_camera(camera, list(samples.values()), self._make_pairs(samples, convention, camera))
        further_zoom, camera = convention.split(camera)
        optics = self._scan.stored[stated[0].index].color_optics
        shifts = [sample.measure_displacement(estimate.camera, ColorCamera()) for sample in stated]
        displacement_px = float(np.mean(shifts) * max(optics.size))
        return Correction(camera, depth_zoom @ further_zoom, convention, optics.intrinsics(), displacement_px)

    def _sample_fold(self, frames: list[int]) -> Fold:
        anchors = [frames[row] for row in sample_indices(len(frames), ANCHORS_PER_FOLD)] if frames else []
        pairs = [] if self._poses is None else choose_pairs(anchors, frames, self._poses, self._typical_depth)
        indices = sorted({*anchors, *(index for pair in pairs for index in pair)})
        loaded = prefetch_map(lambda row: make_sample(row, self._scan[row], self.motions[row]), indices)
        samples = dict(zip(indices, loaded, strict=True))
        self._samples.update(samples)
        self._pairs += pairs
        return Fold(list(samples.values()), partial(self._make_pairs, samples, Convention(), ColorCamera()))

    def _make_pairs(
        self, samples: Mapping[int, FrameSample], convention: Convention, camera: ColorCamera
    ) -> list[FramePair]:
        if self._poses is None:
            return []
        poses = {
            index: self._poses[index] @ convention.stated_from_depth(camera, sample.motion)
            for index, sample in samples.items()
        }
        return make_pairs(samples, self._pairs, poses, self._typical_depth)
