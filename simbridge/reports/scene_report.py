"""`report.html`: what a scene looks like, what is in it, and how far to trust it."""

from pathlib import Path

import shapely

from reconstruct.scene.manifest import Support
from reconstruct.scene.supports import top_polygon
from simbridge.evaluation.grading import grade
from simbridge.pages.html import write_page
from simbridge.reports.portraits import portraits
from simbridge.reports.renders import comparisons, numbered_pictures, robot_views, surveys
from simbridge.scene import Scene

REPORT_NAME = "report.html"


def write_scene_report(scene: Scene) -> Path:
    """Write the report into the scene's folder, and return its path."""
    path = scene.folder / REPORT_NAME
    write_page(
        path,
        "scene.html",
        manifest=scene.manifest,
        grade=grade(scene.folder, scene.manifest),
        comparisons=comparisons(scene),
        gallery=numbered_pictures(scene),
        surveys=surveys(scene),
        portraits=portraits(scene),
        robot_views=robot_views(scene),
        support_paths=[_trace_outline(support) for support in scene.manifest.supports],
    )
    return path


def _trace_outline(support: Support) -> str:
    """Return the top of a support as an SVG path in metres. SVG's y axis points down."""
    rings = map(shapely.get_coordinates, shapely.get_rings(top_polygon(support)))
    return " ".join("M" + " ".join(f"{x:.4f},{-y:.4f}" for x, y in ring) + "Z" for ring in rings)
