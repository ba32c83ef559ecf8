"""`report.html`: what a scene looks like, what is in it, and how far to trust it."""

from pathlib import Path

from simbridge.grading import grade
from simbridge.reports.pages import write_page
from simbridge.reports.portraits import portraits
from simbridge.reports.renders import comparisons, gallery, robot_views, surveys
from simbridge.scene import Scene

REPORT_NAME = "report.html"
GALLERY_COUNT = 6


def write_scene_report(scene: Scene) -> Path:
    """Write the report into the scene's folder, and return its path."""
    path = scene.folder / REPORT_NAME
    write_page(
        path,
        "scene.html",
        manifest=scene.manifest,
        grade=grade(scene.folder, scene.manifest),
        comparisons=comparisons(scene),
        gallery=gallery(scene, GALLERY_COUNT),
        surveys=surveys(scene),
        portraits=portraits(scene),
        robot_views=robot_views(scene),
    )
    return path
