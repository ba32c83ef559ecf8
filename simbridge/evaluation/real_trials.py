"""Write overlay images and a score sheet for repeating the simulated initial states on the real robot."""

import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from reconstruct.core.errors import InputError
from reconstruct.runtime.atomic_output import AtomicOutput, disown_files
from reconstruct.runtime.hashing import hash_file
from simbridge.envs.env import SceneEnv
from simbridge.evaluation.results import Results
from simbridge.pages.html import write_page
from simbridge.rendering.camera_placement import resize_camera
from simbridge.rollout.episode import SceneTask, describe_initial_state
from simbridge.tables.result_columns import INITIAL_STATE_COLUMNS, RESULTS_LAYOUT
from simbridge.tables.rows import NAME_COLUMNS, Row, read_rows
from simbridge.tables.writing import write_csv, write_xlsx

logger = logging.getLogger(__name__)

SHEET_FOLDER_NAME = "real-trials"
SHEET_PATHS = (f"{SHEET_FOLDER_NAME}/sheet.xlsx", f"{SHEET_FOLDER_NAME}/sheet.csv")

# A filled sheet belongs to an evaluation only while all of these are the same.
IDENTITY_COLUMNS = (*NAME_COLUMNS, "seed", "task_version", *INITIAL_STATE_COLUMNS)

OVERLAY_SIZE_PX = 960
OUTLINE_RGBA, OUTLINE_WIDTH_PX = (255, 0, 200, 255), 2
OTHERS_OPACITY, TARGET_OPACITY = 110, 170


def write_sheet(results: Results, folder: Path, starts: int, names: dict[SceneTask, str]) -> None:
    """Write the real-trial score sheet and overlays for the first `starts` episodes per scene and task."""
    (folder / SHEET_FOLDER_NAME).mkdir()
    policies = list(dict.fromkeys(episode.trial.policy for episode in results.episodes))
    rows, shown = [], []
    for scene_task, spec in results.env_specs.items():
        trials = [e.trial for e in results.episodes if e.trial.scene_task == scene_task]
        trials = [trial for trial in trials if trial.policy == policies[0]]
        with closing(spec.open()) as env:
            for trial in trials[:starts]:
                env.reset(seed=trial.seed)
                stem = f"{names[scene_task]}{trial.number:03d}"
                pictures = list(_write_overlays(env, folder / SHEET_FOLDER_NAME, stem))
                facts = describe_initial_state(env) | {
                    "scene": trial.scene,
                    "seed": trial.seed,
                    "target": spec.target or "",
                    "destination": spec.destination or "",
                    "task_version": spec.task_version,
                }
                shown.append({"trial": trial, "pictures": pictures, **facts})
                # Shuffle the policies, so that a warming motor or fading daylight favors none of them.
                for index in np.random.default_rng(trial.seed).permutation(len(policies)):
                    blank = {"policy": policies[index], "task": trial.task, "episode": trial.number}
                    blank |= dict.fromkeys(("success", "failure", "notes"))
                    rows.append(blank | {"picture": pictures[0], **facts, "domain": "real"})
    write_xlsx(folder / SHEET_PATHS[0], rows, "Real trials")
    write_csv(folder / SHEET_PATHS[1], rows)
    write_page(folder / SHEET_FOLDER_NAME / "overlay.html", "overlay.html", starts=shown)


def keep_filled_sheets(output: AtomicOutput) -> None:
    """Preserve score sheets that the user filled in. If the trials changed, rename the sheet to `.kept`."""
    if (receipt := output.read_previous_receipt()) is None:
        return
    for name in (name for name in SHEET_PATHS if (output.out / name).exists()):
        old = _read_sheet(output.out / name)
        filled = old is None or any(row["success"] or row["failure"] or row["notes"] for row in old)
        changed = receipt.digests.get(name) not in (None, hash_file(output.out / name))
        if filled or changed or name not in receipt.files:
            disown_files(output.out, output.kind, {name})
            if not (output.draft / name).exists():
                continue
            if old and _has_same_trials(old, _read_sheet(output.draft / name) or []):
                (output.draft / name).unlink()
            else:
                logger.warning(
                    "The trials have changed. Your %s now ends in .kept, beside a blank one.", name
                )


def _read_sheet(path: Path) -> list[Row] | None:
    try:
        return list(read_rows(path, RESULTS_LAYOUT))
    except InputError:
        return None


def _has_same_trials(old: list[Row], new: list[Row]) -> bool:
    """Return whether two sheets list the same trials, by the `IDENTITY_COLUMNS` that the old one has."""
    columns = [column for column in IDENTITY_COLUMNS if any(column in row.cells for row in old)]

    def identify(rows: list[Row]) -> set[tuple[str, ...]]:
        return {tuple(row[column].removesuffix(".0") for column in columns) for row in rows}

    return identify(old) == identify(new)


def _write_overlays(env: SceneEnv, folder: Path, stem: str) -> Iterator[str]:
    """Write a translucent image with the target outlined for each fixed camera, and yield the file names."""
    cameras = list(env.rig.cameras.values())
    target_ids = []
    if env.context.target is not None:
        target_ids.append(env.world.entities.indices("object")[env.context.target.index])
    for camera in [camera for camera in cameras if camera.mount == "scene"] or cameras:
        view = env.rig.render(resize_camera(camera, OVERLAY_SIZE_PX), [env.snapshot()]).to_numpy()
        target = np.isin(view.ids[0], target_ids)
        picture = np.dstack([view.rgb[0], np.where(target, TARGET_OPACITY, OTHERS_OPACITY).astype(np.uint8)])
        smoothed = cv2.medianBlur(target.astype(np.uint8), 5)
        contours, _ = cv2.findContours(smoothed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        cv2.drawContours(picture, contours, -1, OUTLINE_RGBA, OUTLINE_WIDTH_PX)
        Image.fromarray(picture).save(folder / f"{stem}-{camera.name}.png", compress_level=3)
        yield f"{stem}-{camera.name}.png"
