"""What the calibrations from logs share: data that is held out, and whether a fit is worth storing."""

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
CalibrationResult = dict[str, Any]
HELD_OUT_SHARE = 0.2


def read_complete_manifest(scene: Path) -> tuple[Path, Manifest]:
    folder = resolve_scene_folder(scene)
    return folder, place_robot_and_cameras(folder, read_manifest(folder))


def prepare_exploration(scene: Path, out: Path | None) -> tuple[Path, Manifest]:
    """The scene in which a motion is proposed, which is then written to `out`."""
    folder, manifest = read_complete_manifest(scene)
    if out is not None and (out.exists() or not out.parent.is_dir()):
        raise InputError(f"{out} exists already, or its folder does not. Give a new file for the motion.")
    if manifest.require_robot().source == "assumed":
        logger.warning("The robot's place in the scene is assumed, so check for yourself that it has room.")
    return folder, manifest


def format_uncertainty_left(figures: CalibrationResult, otherwise: str) -> list[str]:
    return [
        f"Expected share of the uncertainty that is left (after {otherwise}):",
        *(
            f"  {name:<22}{left['proposed']:>4.0%} ({left['random']:.0%})"
            for name, left in figures["uncertainty_left"].items()
        ),
    ]


def refuse_overlap(logs: Sequence[Path], hold_out: Sequence[Path]) -> None:
    for path in hold_out:
        if path.resolve() in [log.resolve() for log in logs]:
            raise InputError(f"{path} is both fitted and held out. Give it once.")


def accept_fit(errors: dict[str, float], unit: str) -> bool:
    """Or no worse than chance would make it."""
    if errors["after"] <= 1.1 * errors["before"] + 1e-4:
        return True
    logger.warning(
        "The scene is left as it was: on the held-out data its own values are off by %.3g %s, these by %.3g.",
        errors["before"],
        unit,
        errors["after"],
    )
    return False


@dataclass(frozen=True)
class Estimate:
    value: float
    uncertainty: float | None  # Half the width of its 95% interval. None if the data cannot determine it.

    def to_physical(self) -> PhysicalValue[float]:
        source = "assumed" if self.uncertainty is None else "identified"
        return PhysicalValue[float].model_validate(vars(self) | {"source": source})

    def __str__(self) -> str:
        return (
            f"{self.value:z.4f} ?"
            if self.uncertainty is None
            else f"{self.value:z.4f} ±{self.uncertainty:.4f}"
        )
