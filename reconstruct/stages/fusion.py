"""The fusion stage: prepare a scan's frames, fuse them into a TSDF, and align both with the support."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from os import fsencode
from pathlib import Path

import numpy as np
import torch

from reconstruct.config import BuildConfig
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.region_of_interest import RegionOfInterest
from reconstruct.fusion.scene_surface import SceneSurface, analyze_surface
from reconstruct.fusion.tsdf import FusedSurface, fuse_tsdf
from reconstruct.fusion.up_direction import find_ground_plane
from reconstruct.fusion.visibility import remove_transients
from reconstruct.runtime.stage_cache import NO_CACHE, StageCache
from reconstruct.scans.formats import get_scan_name
from reconstruct.scans.images import FrameImages
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import ColorRegistration, Provenance
from reconstruct.splats.presets import get_quality_preset
from reconstruct.tracking.preparation import FrameSet, PreparedScan, prepare_frames


@dataclass(frozen=True)
class FusedScan:
    """A scan's frames and fused surface in the scene frame, where the main support is at z = 0."""

    scene_from_scan: np.ndarray
    frames: FrameSet
    typical_depth: float
    fused: FusedSurface
    region: RegionOfInterest
    support_noise: float  # The RMS distance of the main support's surface from z = 0.
    warnings: list[BuildWarning]
    built_from: Provenance

    def analyze_surface(self) -> SceneSurface:
        return analyze_surface(self.fused, self.support_noise, self.region.distance)


def fuse_scan(
    scan: Scan,
    config: BuildConfig,
    device: torch.device,
    requested: Sequence[FrameImages] = (),
    cache: StageCache = NO_CACHE,
) -> FusedScan:
    """Pose and register the frames, fuse their depth, and transform the results into the scene frame.

    The `requested` frames are loaded whether or not they become keyframes.
    """
    side = get_quality_preset(config.quality).longest_side
    prepared = prepare_frames(scan, side, hold_out=config.hold_out, stages=cache, requested=requested)
    depth = prepared.typical_depth
    training, occluded, motion_warnings = remove_transients(prepared.frames.training, depth)
    fused = fuse_tsdf(training, depth, prepared.mismatch, device, prepared.streamed)
    region = fused.sample_region(training)
    ground = find_ground_plane(region)
    scene_from_local = ground.scene_from_scan
    return FusedScan(
        scene_from_scan=scene_from_local @ prepared.local_from_scan,
        frames=replace(prepared.frames, training=training, occluded=occluded).transform(scene_from_local),
        typical_depth=depth,
        fused=fused.transform(scene_from_local),
        region=region.transform(scene_from_local),
        support_noise=ground.noise,
        warnings=prepared.scan.warnings + motion_warnings + ground.warnings,
        built_from=_make_provenance(prepared, config, device, fused.resolution.voxel),
    )


def _make_provenance(
    prepared: PreparedScan, config: BuildConfig, device: torch.device, voxel: float
) -> Provenance:
    scan, registration = prepared.scan, prepared.registration
    return Provenance(
        scan_name=_make_printable(get_scan_name(scan.path)),
        scan_format=scan.format,
        frames=len(scan),
        simbridge_version=version("simbridge"),
        quality=config.quality,
        device=device.type,
        hold_out=config.hold_out,
        voxel_size_m=voxel,
        rasterizer=config.rasterizer,
        poses="tracked" if scan.tracked else "given",
        splats=None if config.splats is None else _make_printable(Path(config.splats).name),
        color_registration=None if registration is None else ColorRegistration(**asdict(registration)),
    )


def _make_printable(file_name: str) -> str:
    return fsencode(file_name).decode(errors="replace")
