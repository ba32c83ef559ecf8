"""What a data set holds for each frame."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from reconstruct.core.errors import InputError

IMAGE_DTYPES = ("video", "image")
NUMERIC_DTYPES = ("float32", "int64", "bool")


@dataclass(frozen=True)
class Feature:
    """A "video" or an "image" has frames of (H, W, 3) uint8. Any other dtype is NumPy's."""

    dtype: str
    shape: tuple[int, ...]
    names: tuple[str, ...] | None = None

    @property
    def is_image(self) -> bool:
        return self.dtype in IMAGE_DTYPES


# Every data set has these beside its own features.
INDEX_FEATURES = {
    "timestamp": Feature("float32", (1,)),
    "frame_index": Feature("int64", (1,)),
    "episode_index": Feature("int64", (1,)),
    "index": Feature("int64", (1,)),
    "task_index": Feature("int64", (1,)),
}


def check_features(features: Mapping[str, Feature]) -> None:
    if not features:
        raise InputError("A data set needs at least one feature.")
    for key, feature in features.items():
        dtype, shape = feature.dtype, feature.shape
        if key in INDEX_FEATURES or key == "task":
            raise InputError(f"LeRobot keeps the name {key!r} for itself. Give the feature another.")
        if not re.fullmatch(r"\w[\w. -]*", key):
            raise InputError(
                f"{key!r} cannot name a feature, because it may become a folder's name. "
                "Use letters, digits, '_', '-' and '.'."
            )
        if dtype not in IMAGE_DTYPES + NUMERIC_DTYPES:
            raise InputError(
                f"{key} has the dtype {dtype!r}. Choose from: {', '.join(IMAGE_DTYPES + NUMERIC_DTYPES)}."
            )
        if feature.is_image and (len(shape) != 3 or shape[2] != 3 or min(shape) < 1):
            raise InputError(f"{key} has the shape {shape}, but a picture needs (height, width, 3).")
        if not feature.is_image and (len(shape) not in (1, 2) or min(shape) < 1):
            raise InputError(f"{key} has the shape {shape}, but numbers need one or two sizes above 0.")
