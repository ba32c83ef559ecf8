"""Run a build's stages up to its rigid bodies, and compare those with the shapes that were scanned."""

from dataclasses import dataclass

import numpy as np
import torch
import trimesh

from reconstruct.bodies.rigid_bodies import RigidBodies, build_rigid_bodies
from reconstruct.config import BuildConfig
from reconstruct.core.transforms import transform_points
from reconstruct.scans.formats import read_scan
from reconstruct.segmentation.instances import segment_objects
from reconstruct.stages.fusion import fuse_scan
from reconstruct.stages.segmentation import make_segmenter
from tests.reconstruct.stages import BLUE, SCAN_FROM_STAGE, orbit, table, write_scan


@dataclass
class FoundObjects:
    result: RigidBodies
    scene_from_scan: np.ndarray
    warnings: list[str]

    @property
    def stage_from_scene(self):
        return np.linalg.inv(self.scene_from_scan @ SCAN_FROM_STAGE)

    def sizes(self):
        return np.array([np.ptp(body.mesh.vertices, axis=0) for body in self.result.bodies])

    def in_stage(self, body, points):
        return transform_points(self.stage_from_scene @ body.scene_from_object, points)

    def assert_are(self, things, within=0.004):
        """Check that the bodies have the bounds of `things`, and return the index of each one's body."""
        corners = [self.in_stage(body, body.mesh.vertices) for body in self.result.bodies]
        boxes = np.array([(points.min(axis=0), points.max(axis=0)) for points in corners])
        assert len(boxes) == len(things)
        order = [int(np.abs(boxes - mesh.bounds).sum(axis=(1, 2)).argmin()) for mesh, _ in things]
        np.testing.assert_allclose(
            boxes[order], np.array([mesh.bounds for mesh, _ in things]), rtol=0, atol=within
        )
        return order


def find_objects(folder, segmenter="geometry", frames=slice(None), masks=None):
    config = BuildConfig(folder, folder / "scene", "draft", segmenter=segmenter, masks=masks)
    cpu = torch.device("cpu")
    scan = read_scan(folder)[frames]
    chosen = make_segmenter(scan, config, cpu)
    fusion = fuse_scan(scan, config, cpu, chosen.frames)
    surface, views = fusion.analyze_surface(), fusion.frames.training
    segmentation = segment_objects(surface, views, chosen, fusion.frames.requested)
    result = build_rigid_bodies(segmentation, surface, views, fusion.region, cpu)
    return FoundObjects(
        result, fusion.scene_from_scan, fusion.warnings + segmentation.warnings + result.warnings
    )


def find_on_table(tmp_path, things, poses=None, segmenter="geometry", **faults):
    poses = poses or orbit(12, elevations=(20, 45, 70))
    return find_objects(write_scan(tmp_path / "scan", [*table(), *things], poses, 1.3, **faults), segmenter)


def can(radius, height, at=(0, 0, 0), color=BLUE):
    return trimesh.creation.cylinder(radius, height).apply_translation(np.add(at, (0, 0, height / 2))), color


def arc(degrees, elevation=40, count=6):
    """Return camera poses along a narrow arc of a level orbit."""
    every = orbit(360, elevations=(elevation,))
    return [every[round(angle)] for angle in np.linspace(20, 20 + degrees, count)]
