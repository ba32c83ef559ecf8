"""An order for one scene, and whether it has been carried out already. Importing it loads no PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.core.format_versions import NewerFormatError
from reconstruct.runtime.hashing import file_digest
from reconstruct.runtime.receipts import read_receipt
from reconstruct.scene.build_inputs import Inputs
from reconstruct.scene.reader import read_manifest
from simbridge.robots.description import files_of_robot


@dataclass(frozen=True)
class Order:
    scan: Path
    out: Path
    quality: str = "standard"
    device: str = "auto"
    hold_out: bool = False
    rasterizer: str = "simbridge"
    splats: Path | None = None
    robot: str = "panda"
    reading: Mapping[str, Any] = field(default_factory=dict)  # The keywords of `read_scan`.
    force: bool = False
    segmenter: str = "sam2"
    masks: Path | None = None
    sam_weights: Path | None = None

    def inputs(self) -> Inputs:
        settings = {
            name: getattr(self, name)
            for name in ("quality", "device", "hold_out", "rasterizer", "splats", "segmenter", "masks")
        }
        files = files_of_robot(self.robot)
        robot = [file_digest(path) for path in files] or self.robot
        return Inputs.of(self.scan, self.out, {**settings, "robot": robot, **self.reading})

    def reason_to_build(self) -> str | None:
        """None if the scene is up to date. Empty if there is none, or if it is built by force."""
        if self.force or (receipt := read_receipt(self.out, "scene")) is None:
            return ""
        if changes := self.inputs().changes_since(receipt.made_from):
            return " and ".join(changes)
        try:
            manifest = read_manifest(self.out)
            if receipt.changed_in(self.out):  # That may be its user's work, which stays.
                from simbridge.scene import load_scene

                load_scene(self.out, "cpu")
        except NewerFormatError:
            raise
        except InputError:
            return "it is damaged"
        if not receipt.is_complete_in(self.out):
            return "some of its files are missing"
        if manifest.built_from.segmenter == "geometry" and self.segmenter != "geometry":
            return "SAM 2.1's weights are now available" if _has_sam_weights(self.sam_weights) else None
        return None


@cache  # Without a network, a batch waits for one failed download instead of one for each scene.
def _has_sam_weights(folder: Path | None) -> bool:
    from reconstruct.segmentation.sam import can_load_weights

    return can_load_weights(folder)
