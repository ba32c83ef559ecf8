"""The reconstruction pipeline: the steps from a scan to the files of a scene."""

from pathlib import Path

import torch

from reconstruct.bodies.rigid_bodies import build_rigid_bodies
from reconstruct.config import BuildConfig
from reconstruct.physics.settling import settle_objects, stabilize_objects
from reconstruct.runtime.stage_cache import StageCache
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import Manifest
from reconstruct.segmentation.instances import segment_objects
from reconstruct.stages.fusion import fuse_scan
from reconstruct.stages.segmentation import make_segmenter
from reconstruct.stages.splats import make_splats
from reconstruct.stages.writing import write_scene


def reconstruct_scene(
    scan: Scan, folder: Path, config: BuildConfig, device: torch.device, cache: StageCache
) -> Manifest:
    """Write the splats, meshes and URDFs of a scan's scene into `folder`, and return the scene's manifest.

    `cache` keeps the result of each slow stage, so that an interrupted build resumes after it.
    """
    segmenter = make_segmenter(scan, config, device)
    fusion = cache.run("fusion", fuse_scan, scan, config, device, segmenter.frames, cache)
    surface = fusion.analyze_surface()
    views, mask_views = fusion.frames.training, fusion.frames.requested
    instances = cache.run("segmentation", segment_objects, surface, views, segmenter, mask_views)
    bodies = cache.run("bodies", build_rigid_bodies, instances, surface, views, fusion.region, device)
    splats = make_splats(fusion, bodies, config, device, cache)
    manifest = write_scene(folder, fusion, instances, bodies, splats)
    manifest = stabilize_objects(folder, manifest, bodies.balance_points)
    return settle_objects(folder, manifest)
