"""What the calibrations from logs share: data that is held out, and whether a fit is worth storing."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_manifest
from simbridge.placement import furnish
from simbridge.scene import scene_folder

logger = logging.getLogger(__name__)
Figures = dict[str, Any]
HELD_SHARE = 0.2


def opened(scene: Path) -> tuple[Path, Manifest]:
    folder = scene_folder(scene)
    return folder, furnish(folder, read_manifest(folder))


def planning_in(scene: Path, out: Path | None) -> tuple[Path, Manifest]:
    """The scene in which a motion is proposed, which is then written to `out`."""
    folder, manifest = opened(scene)
    if out is not None and (out.exists() or not out.parent.is_dir()):
        raise InputError(f"{out} exists already, or its folder does not. Give a new file for the motion.")
    if manifest.require_robot().source == "assumed":
        logger.warning("The robot's place in the scene is assumed, so check for yourself that it has room.")
    return folder, manifest


def of_uncertainty_left(figures: Figures, otherwise: str) -> list[str]:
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


def is_better(errors: dict[str, float], unit: str) -> bool:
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
