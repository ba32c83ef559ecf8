"""Run a default build's geometry stages, which decide its objects, without training any splats."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import trimesh

from reconstruct.bodies.convex_decomposition import decimate_closed_mesh
from reconstruct.bodies.rigid_bodies import MAX_OBJECT_TRIANGLES
from reconstruct.bodies.solids import complete_solids
from reconstruct.config import BuildConfig
from reconstruct.core.transforms import invert
from reconstruct.scans.formats import read_scan
from reconstruct.segmentation.instances import segment_objects
from reconstruct.segmentation.segmenters import GeometricSegmenter
from reconstruct.stages.fusion import fuse_scan
from reconstruct.stages.segmentation import make_segmenter


def reconstruct_bodies(scan: Path, geometry_only: bool = False) -> tuple[list[trimesh.Trimesh], str]:
    """Return the mesh of each body in the scan's world frame, and the name of the segmenter that ran.

    The bodies are not yet settled. With `geometry_only`, the geometric segmenter replaces the default one.
    """
    config = BuildConfig(scan, Path())
    device = torch.device("cpu")
    frames = read_scan(scan)
    fusion = fuse_scan(frames, config, device)
    surface, views = fusion.analyze_surface(), fusion.frames.training
    segmenter = GeometricSegmenter() if geometry_only else make_segmenter(frames, config, device)
    segmentation = segment_objects(surface, views, segmenter)
    solids = complete_solids(segmentation.instances, surface, views, device)
    scan_from_scene = invert(fusion.scene_from_scan)
    meshes = [
        decimate_closed_mesh(solid.mesh, MAX_OBJECT_TRIANGLES).apply_transform(
            scan_from_scene @ solid.scene_from_object
        )
        for solid in solids
        if solid is not None
    ]
    return meshes, segmentation.source


def start_worker() -> ProcessPoolExecutor:
    """Start one worker process, whose peak memory and this process's are independent.

    A process that is started directly begins with its parent's peak, so the worker comes from a fork server.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    return ProcessPoolExecutor(1, context)
