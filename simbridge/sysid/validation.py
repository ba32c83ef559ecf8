"""Estimates with intervals, and validation on held-out data, for the actuator and contact fits."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.scene.manifest import Manifest, PhysicalValue
from reconstruct.scene.reader import read_manifest
from simbridge.placement import place_robot_and_cameras
from simbridge.scene import resolve_scene_folder

logger = logging.getLogger(__name__)

CalibrationResult = dict[str, Any]  # What a command prints with `--json`.
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Estimate:
    value: float
    uncertainty: float | None  # Half the width of its 95% interval. None if the data cannot determine it.

    def to_physical(self) -> PhysicalValue[float]:
        source = "assumed" if self.uncertainty is None else "identified"
        return PhysicalValue[float].model_validate(vars(self) | {"source": source})

    def __str__(self) -> str:
        interval = "?" if self.uncertainty is None else f"±{self.uncertainty:.4f}"
        return f"{self.value:z.4f} {interval}"


def read_complete_manifest(scene: Path) -> tuple[Path, Manifest]:
    """Return a scene's folder and its manifest, with a robot and cameras placed if it has none."""
    folder = resolve_scene_folder(scene)
    return folder, place_robot_and_cameras(folder, read_manifest(folder))


def prepare_exploration(scene: Path, out: Path | None) -> tuple[Path, Manifest]:
    """Open the scene in which a motion is planned, and check that the file `out` can be created."""
    folder, manifest = read_complete_manifest(scene)
    if out is not None and (out.exists() or not out.parent.is_dir()):
        raise InputError(f"{out} exists already, or its folder does not. Give a new file for the motion.")
    if manifest.require_robot().source == "assumed":
        logger.warning("The robot's pose in the scene is assumed, so check for yourself that it has room.")
    return folder, manifest


def format_uncertainty_left(result: CalibrationResult, baseline: str) -> str:
    ratios = result["uncertainty_left"].items()
    rows = [f"  {name:<22}{ratio['proposed']:>4.0%} ({ratio['random']:.0%})" for name, ratio in ratios]
    return "\n".join([f"Expected fraction of the uncertainty that remains (after {baseline}):", *rows])


def refuse_overlap(logs: Sequence[Path], hold_out: Sequence[Path]) -> None:
    for path in hold_out:
        if path.resolve() in [log.resolve() for log in logs]:
            raise InputError(f"{path} is both fitted and held out. Give it once.")


def accept_fit(errors: dict[str, float], unit: str) -> bool:
    """Tell whether a fit's held-out error is no worse than before, within noise. If it is worse, warn."""
    if errors["after"] <= 1.1 * errors["before"] + 1e-4:
        return True
    message = "The scene is left as it was: its held-out error is %.3g %s, and the fit's is %.3g."
    logger.warning(message, errors["before"], unit, errors["after"])
    return False
