"""Run the demo: generate a scan, build its scene, rank scripted policies, and write a page of the results."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.runtime.atomic_output import open_draft_folder
from reconstruct.runtime.threads import count_usable_cores
from reconstruct.scans.formats import read_scan
from reconstruct.scans.scan import Frame, Scan
from simbridge.building.build import build
from simbridge.core.proportions import CONFIDENCE_LEVEL
from simbridge.demo.ground_truth import GroundTruthComparison, compare_with_ground_truth
from simbridge.demo.tabletop import make_tabletop, write_scan
from simbridge.editing.corrections import edit
from simbridge.evaluation.evaluate import evaluate
from simbridge.evaluation.outputs import write_outputs
from simbridge.evaluation.results import Results, format_rank_range
from simbridge.pages.html import write_page
from simbridge.pages.images import EmbeddedDepth, EmbeddedImage
from simbridge.policies import ScriptedExpert
from simbridge.policies.names import PolicyLike
from simbridge.reports.outlines import get_object_color
from simbridge.reports.scene_report import REPORT_NAME, render_overviews
from simbridge.rollout.episode import Episode
from simbridge.scene import Scene

logger = logging.getLogger(__name__)

PAGE_NAME = "index.html"
SCAN_FOLDER = "generated-scan"
SCENE_FOLDER = "scene"
EVALUATION_FOLDER = "evaluation"

# The page shows the frames at these fractions of the scan, one from each of its three orbits.
FRAME_SHARES = (0.1, 0.5, 0.9)


TASK = "lift"
TARGET = "cup"
HORIZON_S = 8.0  # Scripted policies are quick, and the default would only make their failures slow.

# With so few episodes, more workers would take longer to start than they save.
MAX_DEMO_WORKERS = 4


class DemoPolicy(NamedTuple):
    policy: PolicyLike
    description: str


def _make_noisy_expert(aim_error: float) -> DemoPolicy:
    return DemoPolicy(
        ScriptedExpert(aim_error=aim_error),
        f"The expert, misjudging where the object is by {1000 * aim_error:g} mm (standard deviation).",
    )


DEMO_POLICIES = {
    "expert": DemoPolicy("expert", "The task's scripted policy, which is told where the object is."),
    "slightly-off": _make_noisy_expert(0.01),
    "far-off": _make_noisy_expert(0.04),
    "random": DemoPolicy("random", "Draws every action at random."),
}


@dataclass(frozen=True)
class RolloutVideo:
    url: str
    poster: EmbeddedImage
    episode: Episode


@dataclass(frozen=True)
class DemoConfig:
    frames: int
    image_size: tuple[int, int]
    quality: str
    episodes: int  # For each policy.
    videos: int  # For each policy.


DEFAULT_DEMO_CONFIG = DemoConfig(frames=40, image_size=(640, 480), quality="draft", episodes=25, videos=1)


def run_demo(folder: Path, config: DemoConfig) -> Results:
    """Run the demo in an empty folder, and return the results of its evaluation."""
    logger.info("Step 1 of 3: generate a scan of a table")
    tabletop = make_tabletop()
    write_scan(tabletop, folder / SCAN_FOLDER, config.frames, *config.image_size)
    scan = read_scan(folder / SCAN_FOLDER)

    logger.info("Step 2 of 3: build its scene")
    scene = build(folder / SCAN_FOLDER, folder / SCENE_FOLDER, config.quality)
    matches = compare_with_ground_truth(tabletop, scene.manifest).matches
    names = {match.found.name: {"name": match.true.name} for match in matches if match.found}
    scene = edit(scene, {"objects": names})  # An instruction names its object.
    comparison = compare_with_ground_truth(tabletop, scene.manifest)

    logger.info("Step 3 of 3: rank %d policies on %s", len(DEMO_POLICIES), TASK)
    results = evaluate(
        scene,
        TASK,
        {name: entry.policy for name, entry in DEMO_POLICIES.items()},
        config.episodes,
        target=comparison.found_name(TARGET),
        horizon=HORIZON_S,
        workers=min(count_usable_cores(), MAX_DEMO_WORKERS, config.episodes),
    )
    with open_draft_folder(folder / EVALUATION_FOLDER, "evaluation") as staged:
        recorded = write_outputs(results, staged, config.videos)
    videos = {path.relative_to(staged): episode for path, episode in recorded.items()}

    write_demo_page(folder, scan, scene, comparison, results, videos)
    return results


def write_demo_page(
    folder: Path,
    scan: Scan,
    scene: Scene,
    comparison: GroundTruthComparison,
    results: Results,
    videos: Mapping[Path, Episode],
) -> None:
    """Write the demo's page. The paths in `videos` are relative to the evaluation's folder."""
    frames = [scan[int(share * len(scan))] for share in FRAME_SHARES]
    rows = results.rows()
    ranked = [row["policy"] for row in rows]
    clips = []
    for path, episode in videos.items():
        poster = _read_last_frame(folder / EVALUATION_FOLDER / path)
        clips.append(RolloutVideo(f"{EVALUATION_FOLDER}/{path.as_posix()}", poster, episode))
    (env_spec,) = results.env_specs.values()
    write_page(
        folder / PAGE_NAME,
        "demo.html",
        folders={"scan": SCAN_FOLDER, "scene": SCENE_FOLDER, "evaluation": EVALUATION_FOLDER},
        report=f"{SCENE_FOLDER}/{REPORT_NAME}",
        photographs=[EmbeddedImage.from_rgb(np.asarray(frame.color)) for frame in frames],
        depths=[EmbeddedDepth.from_depth(frame.depth) for frame in frames],
        renders=[_render_from_frame(scene, frame) for frame in frames],
        overview=render_overviews(scene)[0],
        manifest=scene.manifest,
        colors={entry.name: get_object_color(index) for index, entry in enumerate(scene.manifest.objects)},
        comparison=comparison,
        tilt_degrees=np.degrees(comparison.tilt),
        env_spec=env_spec,
        rows=rows,
        board=results.boards()[0],
        rank_range=format_rank_range,
        confidence=CONFIDENCE_LEVEL,
        policies=DEMO_POLICIES,
        videos=sorted(clips, key=lambda video: ranked.index(video.episode.trial.policy)),
    )


def _render_from_frame(scene: Scene, frame: Frame) -> EmbeddedImage:
    scene_from_camera = np.array(scene.manifest.scene_from_scan) @ np.asarray(frame.world_from_camera)
    height, width = np.asarray(frame.color).shape[:2]
    return EmbeddedImage.from_rgb(scene.render(frame.color_intrinsics, scene_from_camera, width, height).rgb)


def _read_last_frame(path: Path) -> EmbeddedImage:
    video = cv2.VideoCapture(str(path))
    last = None
    try:
        while (read := video.read())[0]:
            last = read[1]
    finally:
        video.release()
    if last is None:
        raise OSError(f"OpenCV cannot read {path}, which it has just written.")
    return EmbeddedImage.from_rgb(cv2.cvtColor(last, cv2.COLOR_BGR2RGB))
