"""The training budget of each `--quality` preset. The scene's geometry does not depend on it."""

from dataclasses import dataclass

from reconstruct.core.errors import unknown_name_error


@dataclass(frozen=True)
class QualityPreset:
    steps: int  # Each step uses one photo. A budget in steps, not seconds, makes builds repeatable.
    max_splats: int
    longest_side: int  # The longest side of the training images, in pixels.
    sh_degree: int  # The degree of the spherical harmonics.
    # The most steps per photo. With 12 photos, 250 gave no better images than 125, and a rougher surface.
    max_epochs: int = 110


QUALITY_PRESETS = {
    "draft": QualityPreset(steps=800, max_splats=80_000, longest_side=640, sh_degree=1),
    "standard": QualityPreset(steps=3000, max_splats=120_000, longest_side=640, sh_degree=3),
    "high": QualityPreset(steps=12_000, max_splats=400_000, longest_side=960, sh_degree=3, max_epochs=200),
}


def get_quality_preset(quality: str) -> QualityPreset:
    if quality not in QUALITY_PRESETS:
        raise unknown_name_error("quality", quality, QUALITY_PRESETS)
    return QUALITY_PRESETS[quality]
