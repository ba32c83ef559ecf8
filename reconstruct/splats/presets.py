"""What each `--quality` spends on splats. Geometry does not depend on it."""

from dataclasses import dataclass

from reconstruct.core.errors import unknown_name_error


@dataclass(frozen=True)
class QualityPreset:
    steps: int  # One image each. The budget is in steps, not seconds, so that a build repeats exactly.
    max_splats: int
    longest_side: int  # Of the images, in pixels.
    sh_degree: int  # Of the harmonics.
    # Steps for each photo. With 12 photos, 250 gave no better images than 125, and a rougher surface.
    max_epochs: int = 110


QUALITY_PRESETS = {
    "draft": QualityPreset(steps=800, max_splats=80_000, longest_side=640, sh_degree=1),
    "standard": QualityPreset(steps=3000, max_splats=120_000, longest_side=640, sh_degree=2),
    "high": QualityPreset(steps=12_000, max_splats=400_000, longest_side=960, sh_degree=3, max_epochs=200),
}


def get_quality_preset(quality: str) -> QualityPreset:
    if quality not in QUALITY_PRESETS:
        raise unknown_name_error("quality", quality, QUALITY_PRESETS)
    return QUALITY_PRESETS[quality]
