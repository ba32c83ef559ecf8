"""The demo from end to end: a scan, its scene, a ranking, and the page that shows them."""

import logging
from dataclasses import dataclass
from pathlib import Path

from reconstruct.runtime.atomic_output import open_draft_folder
from reconstruct.runtime.cores import count_usable_cores
from reconstruct.scans.formats import read_scan
from simbridge.building.build import build
from simbridge.demo.ground_truth import compare_with_ground_truth
from simbridge.demo.page import EVALUATION_FOLDER, SCAN_FOLDER, SCENE_FOLDER, write_demo_page
from simbridge.demo.policies import DEMO_POLICIES
from simbridge.demo.tabletop import make_tabletop, write_scan
from simbridge.evaluation.evaluate import evaluate
from simbridge.evaluation.outputs import write_outputs
from simbridge.evaluation.results import Results

logger = logging.getLogger(__name__)

TASK = "lift"
TARGET = "cup"
HORIZON_S = 8.0  # Scripted policies are quick, and the default would only make their failures slow.

# More workers would not earn back their start on so few episodes.
MAX_DEMO_WORKERS = 4


@dataclass(frozen=True)
class DemoConfig:
    frames: int
    image_size: tuple[int, int]
    quality: str
    episodes: int  # For each policy.
    videos: int  # Likewise.


DEFAULT_DEMO_CONFIG = DemoConfig(frames=40, image_size=(640, 480), quality="draft", episodes=25, videos=1)


def run_demo(folder: Path, effort: DemoConfig) -> Results:
    """Fill an empty folder. The scene and the evaluation in it can be replaced by `build` and `eval`."""
    logger.info("Step 1 of 3: generate a scan of a table")
    tabletop = make_tabletop()
    write_scan(tabletop, folder / SCAN_FOLDER, effort.frames, *effort.image_size)
    scan = read_scan(folder / SCAN_FOLDER)

    logger.info("Step 2 of 3: build its scene")
    scene = build(folder / SCAN_FOLDER, folder / SCENE_FOLDER, effort.quality)
    comparison = compare_with_ground_truth(tabletop, scene.manifest)

    logger.info("Step 3 of 3: rank %d policies on %s", len(DEMO_POLICIES), TASK)
    results = evaluate(
        scene,
        TASK,
        {name: contestant.policy for name, contestant in DEMO_POLICIES.items()},
        effort.episodes,
        target=comparison.found_name(TARGET),
        horizon=HORIZON_S,
        workers=min(count_usable_cores(), MAX_DEMO_WORKERS, effort.episodes),
    )
    with open_draft_folder(folder / EVALUATION_FOLDER, "evaluation") as staged:
        filmed = write_outputs(results, staged, effort.videos)
    videos = {path.relative_to(staged): episode for path, episode in filmed.items()}

    write_demo_page(folder, scan, scene, comparison, results, videos)
    return results
