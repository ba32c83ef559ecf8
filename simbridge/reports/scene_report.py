"""`report.html`: what a scene looks like, what is in it, and how far to trust it."""

from pathlib import Path

import shapely

from reconstruct.scene.manifest import Support
from reconstruct.scene.supports import make_top_polygon
from simbridge.evaluation.grading import grade_scene
from simbridge.pages.html import write_page
from simbridge.reports.portraits import render_closeups
from simbridge.reports.renders import (
    render_held_out_pairs,
    render_numbered_pictures,
    render_overviews,
    render_robot_views,
)
from simbridge.scene import Scene

REPORT_NAME = "report.html"


def write_scene_report(scene: Scene) -> Path:
    """Write the report into the scene's folder, and return its path."""
    path = scene.folder / REPORT_NAME
    write_page(
        path,
        "scene.html",
        manifest=scene.manifest,
        grade=grade_scene(scene.folder, scene.manifest),
        comparisons=render_held_out_pairs(scene),
        gallery=render_numbered_pictures(scene),
        surveys=render_overviews(scene),
        portraits=render_closeups(scene),
        robot_views=render_robot_views(scene),
        support_paths=[_trace_outline(support) for support in scene.manifest.supports],
    )
    return path


def _trace_outline(support: Support) -> str:
    """Return the top of a support as an SVG path in metres. SVG's y axis points down."""
    rings = map(shapely.get_coordinates, shapely.get_rings(make_top_polygon(support)))
    return " ".join("M" + " ".join(f"{x:.4f},{-y:.4f}" for x, y in ring) + "Z" for ring in rings)
