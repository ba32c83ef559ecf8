"""The reconstruction pipeline: the steps from a scan to the files of a scene."""

from dataclasses import replace
from pathlib import Path

import torch

from reconstruct.bodies.rigid_bodies import build_rigid_bodies
from reconstruct.config import BuildConfig
from reconstruct.physics.settling import settle_objects, stabilize_objects
from reconstruct.runtime.stage_cache import StageCache
from reconstruct.scans.scan import Scan
from reconstruct.scene.manifest import Manifest
from reconstruct.segmentation.instances import Segmentation, segment_objects
from reconstruct.stages.fusion import fuse_scan
from reconstruct.stages.segmentation import make_segmenter
from reconstruct.stages.splats import import_splats, train_splats
from reconstruct.stages.writing import write_scene


def reconstruct_scene(
    scan: Scan, folder: Path, config: BuildConfig, device: torch.device, cache: StageCache
) -> Manifest:
    """Write the splats, meshes and URDFs of a scan's scene into `folder`, and return the scene's manifest.

    `cache` keeps the result of each slow stage, so that an interrupted build resumes after it.
    """

    def is_as_requested(instances: Segmentation) -> bool:
        return not config.is_fallback(instances.source)

    segmenter = make_segmenter(scan, config, device)
    fusion = cache.run("fusion", fuse_scan, scan, config, device, segmenter.frames, cache)
    surface = fusion.analyze_surface()
    views, mask_views = fusion.frames.training, fusion.frames.requested
    instances = cache.run(
        "segmentation", segment_objects, surface, views, segmenter, mask_views, keep_if=is_as_requested
    )
    if not is_as_requested(instances):  # A later run may have SAM's weights, and then finds other objects.
        cache = replace(cache, variant="-fallback")
    bodies = cache.run("bodies", build_rigid_bodies, instances, surface, views, fusion.region, device)
    if config.splats is None:
        splats = cache.run("splats", train_splats, fusion, bodies, config, device)
    else:
        splats = import_splats(Path(config.splats), fusion, bodies, device)
    manifest = write_scene(folder, fusion, instances, bodies, splats)
    manifest = stabilize_objects(folder, manifest, bodies.balance_points)
    return settle_objects(folder, manifest)
