"""The demo's page. It holds its own pictures, and links to the files beside it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from reconstruct.scans.scan import Frame, Scan
from simbridge.core.proportions import CONFIDENCE_LEVEL
from simbridge.demo.ground_truth import GroundTruthComparison
from simbridge.demo.policies import DEMO_POLICIES
from simbridge.evaluation.results import Results, format_rank_range
from simbridge.pages.html import write_page
from simbridge.pages.images import EmbeddedDepth, EmbeddedImage
from simbridge.reports.outlines import get_object_color
from simbridge.reports.renders import render_overviews
from simbridge.reports.scene_report import REPORT_NAME
from simbridge.rollout.episode import Episode
from simbridge.scene import Scene

PAGE_NAME = "index.html"
SCAN_FOLDER = "generated-scan"
SCENE_FOLDER = "scene"
EVALUATION_FOLDER = "evaluation"

# How far through the scan the frames on show are: one from each of its three circles.
FRAME_SHARES = (0.1, 0.5, 0.9)


@dataclass(frozen=True)
class RolloutVideo:
    address: str
    poster: EmbeddedImage
    episode: Episode


def write_demo_page(
    folder: Path,
    scan: Scan,
    scene: Scene,
    comparison: GroundTruthComparison,
    results: Results,
    videos: Mapping[Path, Episode],
) -> None:
    """The paths of `videos` start from the evaluation's folder."""
    frames = [scan[int(share * len(scan))] for share in FRAME_SHARES]
    rows = results.rows()
    ranked = [row["policy"] for row in rows]
    films = [
        RolloutVideo(
            f"{EVALUATION_FOLDER}/{path.as_posix()}",
            _read_last_frame(folder / EVALUATION_FOLDER / path),
            episode,
        )
        for path, episode in videos.items()
    ]
    (setting,) = results.settings.values()
    write_page(
        folder / PAGE_NAME,
        "demo.html",
        folders={"scan": SCAN_FOLDER, "scene": SCENE_FOLDER, "evaluation": EVALUATION_FOLDER},
        report=f"{SCENE_FOLDER}/{REPORT_NAME}",
        photographs=[EmbeddedImage.from_rgb(np.asarray(frame.color)) for frame in frames],
        depths=[EmbeddedDepth.from_depth(frame.depth) for frame in frames],
        renders=[_render_from_frame(scene, frame) for frame in frames],
        survey=render_overviews(scene)[0],
        manifest=scene.manifest,
        colors={entry.name: get_object_color(index) for index, entry in enumerate(scene.manifest.objects)},
        comparison=comparison,
        tilt_degrees=np.degrees(comparison.tilt),
        setting=setting,
        true_names={match.found.name: match.true.name for match in comparison.matches if match.found},
        rows=rows,
        board=results.boards()[0],
        rank_range=format_rank_range,
        confidence=CONFIDENCE_LEVEL,
        contestants=DEMO_POLICIES,
        videos=sorted(films, key=lambda video: ranked.index(video.episode.trial.policy)),
    )


def _render_from_frame(scene: Scene, frame: Frame) -> EmbeddedImage:
    scene_from_camera = np.array(scene.manifest.scene_from_scan) @ np.asarray(frame.world_from_camera)
    height, width = np.asarray(frame.color).shape[:2]
    return EmbeddedImage.from_rgb(scene.render(frame.color_intrinsics, scene_from_camera, width, height).rgb)


def _read_last_frame(path: Path) -> EmbeddedImage:
    video, last = cv2.VideoCapture(str(path)), None
    try:
        while (read := video.read())[0]:
            last = read[1]
    finally:
        video.release()
    if last is None:
        raise OSError(f"OpenCV cannot read {path}, which it has just written.")
    return EmbeddedImage.from_rgb(cv2.cvtColor(last, cv2.COLOR_BGR2RGB))
