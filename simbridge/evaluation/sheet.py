"""What it takes to run the same starts on the real robot: a picture of each, and a sheet to fill in."""

import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from reconstruct.digests import file_digest
from reconstruct.errors import InputError
from reconstruct.staging import Claim, disown
from reconstruct.transforms import transform_points
from simbridge.correlation.rates import LAYOUT
from simbridge.environment import SceneEnv
from simbridge.evaluation.episodes import Place, Trial
from simbridge.evaluation.results import Results
from simbridge.poses import heading
from simbridge.reports.pages import write_page
from simbridge.sensors.framing import resized
from simbridge.tables.rows import Row, read_rows
from simbridge.tables.writing import write_csv, write_xlsx

logger = logging.getLogger(__name__)

FOLDER = "real-trials"
SHEETS = (f"{FOLDER}/sheet.xlsx", f"{FOLDER}/sheet.csv")

PICTURE_SIZE = 960
OUTLINE, OUTLINE_WIDTH = (255, 0, 200, 255), 2
OTHERS_OPACITY, TARGET_OPACITY = 110, 170


def write_sheet(results: Results, folder: Path, starts: int, names: dict[Place, str]) -> None:
    """For the first `starts` of each scene and task. `names` begin the names of their pictures."""
    (folder / FOLDER).mkdir()
    policies = list(dict.fromkeys(episode.trial.policy for episode in results.episodes))
    rows, shown = [], []
    for place, setting in results.settings.items():
        own = [e.trial for e in results.episodes if e.trial.place == place and e.trial.policy == policies[0]]
        with closing(setting.open()) as env:
            for trial in own[:starts]:
                env.reset(seed=trial.seed)
                pictures = list(_pictures(env, folder / FOLDER, f"{names[place]}{trial.number:03d}"))
                facts = _facts(env, trial)
                shown.append({"trial": trial, "pictures": pictures, **facts})
                # In a new order each time, so that a warming motor or fading daylight favours none.
                for index in np.random.default_rng(trial.seed).permutation(len(policies)):
                    blank = {"policy": policies[index], "task": trial.task, "episode": trial.number}
                    blank |= dict.fromkeys(("success", "failure", "notes"))
                    rows.append(blank | {"picture": pictures[0], **facts, "domain": "real"})
    write_xlsx(folder / SHEETS[0], rows, "Real trials")
    write_csv(folder / SHEETS[1], rows)
    write_page(folder / FOLDER / "overlay.html", "overlay.html", starts=shown)


def spare_filled_sheets(claim: Claim) -> None:
    """A sheet that someone has written in is theirs. It keeps its name while the trials stay the same."""
    if (receipt := claim.earlier()) is None:
        return
    for name in (name for name in SHEETS if (claim.out / name).exists()):
        old = _read(claim.out / name)
        filled = old is None or any(row["success"] or row["failure"] or row["notes"] for row in old)
        changed = receipt.digests.get(name) not in (None, file_digest(claim.out / name))
        if filled or changed or name not in receipt.files:
            disown(claim.out, claim.kind, {name})
            if not (claim.draft / name).exists():
                continue
            if old is not None and _trials(old) == _trials(_read(claim.draft / name) or []):
                (claim.draft / name).unlink()
            else:
                logger.warning(
                    "The trials have changed. Your %s now ends in .kept, beside a blank one.", name
                )


def _read(path: Path) -> list[Row] | None:
    try:
        return list(read_rows(path, LAYOUT))
    except InputError:
        return None


def _trials(rows: list[Row]) -> set[tuple[str, ...]]:
    return {tuple(row[key] for key in ("policy", "task", "scene", "seed")) for row in rows}


def _facts(env: SceneEnv, trial: Trial) -> dict[str, Any]:
    """Places are in the frame of the robot's base."""
    base_from_scene, start = env.world.arm.base_from_scene, env.start
    facts: dict[str, Any] = {"instruction": env.task.instruction, "seconds": env.task.seconds}
    if env.task.target is not None:
        pose = base_from_scene @ env.task.target.pose()
        facts |= {
            "target_xyz_m": _listed(pose[:3, 3]),
            "target_yaw_rad": round(float(heading(pose[:3, 0])), 3),
        }
    facts["goal_xyz_m"] = _listed(transform_points(base_from_scene, start.goal))
    return facts | {"joints_rad": _listed(start.joints), "scene": trial.scene, "seed": trial.seed}


def _listed(values: np.ndarray) -> str:
    return "[" + ", ".join(f"{value:.3f}" for value in values) + "]"


def _pictures(env: SceneEnv, folder: Path, stem: str) -> Iterator[str]:
    """Through each fixed camera, half transparent, with the target outlined."""
    cameras = list(env.rig.cameras.values())
    for camera in [camera for camera in cameras if camera.mount == "scene"] or cameras:
        view = env.rig.draw(resized(camera, PICTURE_SIZE), [env.snapshot()]).to_numpy()
        target = view.ids[0] == (-1 if env.task.target is None else env.task.target.index + 1)
        picture = np.dstack([view.rgb[0], np.where(target, TARGET_OPACITY, OTHERS_OPACITY).astype(np.uint8)])
        contours, _ = cv2.findContours(
            cv2.medianBlur(target.astype(np.uint8), 5), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
        )
        cv2.drawContours(picture, contours, -1, OUTLINE, OUTLINE_WIDTH)
        Image.fromarray(picture).save(folder / f"{stem}-{camera.name}.png", compress_level=3)
        yield f"{stem}-{camera.name}.png"
