"""What each `--quality` spends on splats. Geometry does not depend on it."""

from dataclasses import dataclass

from reconstruct.core.errors import unknown_name


@dataclass(frozen=True)
class Recipe:
    steps: int  # One image each. The budget is in steps, not seconds, so that a build repeats exactly.
    max_splats: int
    longest_side: int  # Of the images, in pixels.
    sh_degree: int  # Of the harmonics.
    # Steps for each photo. With 12 photos, 250 gave no better images than 125, and a rougher surface.
    max_epochs: int = 110


RECIPES = {
    "draft": Recipe(steps=800, max_splats=80_000, longest_side=640, sh_degree=1),
    "standard": Recipe(steps=3000, max_splats=120_000, longest_side=640, sh_degree=2),
    "high": Recipe(steps=12_000, max_splats=400_000, longest_side=960, sh_degree=3, max_epochs=200),
}


def recipe_for(quality: str) -> Recipe:
    if quality not in RECIPES:
        raise unknown_name("quality", quality, RECIPES)
    return RECIPES[quality]
