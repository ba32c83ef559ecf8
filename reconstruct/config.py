"""The configuration of one build. Importing it loads no PyTorch."""

from dataclasses import dataclass, field
from pathlib import Path

from reconstruct.scans.options import Location, ScanKeywords
from reconstruct.scene.build_inputs import BuildInputs

# The fields that decide what the scene is. A change to any of them makes an existing scene out of date.
HASHED_FIELDS = ("quality", "device", "hold_out", "rasterizer", "splats", "segmenter", "masks")


@dataclass(frozen=True)
class BuildConfig:
    """The options of a build, as plain values that can be sent to a worker. `simbridge.build` lists them."""

    scan: Path
    out: Path
    quality: str = "standard"
    device: str = "auto"
    hold_out: bool = False
    rasterizer: str = "simbridge"
    splats: Location | None = None
    segmenter: str = "sam2"
    masks: Location | None = None
    sam_weights: Location | None = None
    scan_options: ScanKeywords = field(default_factory=ScanKeywords)  # The keywords of `read_scan`.
    # Only `simbridge` places a robot and skips a scene that is up to date.
    robot: str = "panda"
    force: bool = False

    def hash_inputs(self, robot: object = None) -> BuildInputs:
        """Return the hashed settings and files that determine the scene. `robot` identifies its robot."""
        settings = {name: getattr(self, name) for name in HASHED_FIELDS}
        return BuildInputs.collect(self.scan, self.out, {**settings, "robot": robot, **self.scan_options})

    def is_fallback(self, segmenter: str) -> bool:
        """Tell whether `segmenter`, which the build used, is "geometry" although another was requested."""
        return segmenter == "geometry" and self.segmenter != "geometry"
