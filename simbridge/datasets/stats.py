"""The statistics with which LeRobot's policies normalise their inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simbridge.datasets.features import Feature

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
STATISTIC_NAMES = ("min", "max", "mean", "std", *QUANTILES, "count")
# Pictures and grids are sampled. With this many values, a mean is off by about 1% of their deviation.
MAX_STATISTIC_SAMPLES = 8192
# A grid this narrow is a list of points, whose coordinates differ in kind. A wider one maps one quantity.
MAX_POINT_COORDINATES = 9


def compute_statistics(values: np.ndarray, feature: Feature) -> dict[str, Any]:
    """Of (T, *shape): for each entry of a vector, each coordinate of points, each colour, or a whole map."""
    is_map = len(feature.shape) == 2 and feature.shape[1] > MAX_POINT_COORDINATES
    rows = values.reshape(-1, 1 if is_map else feature.shape[-1])
    if len(feature.shape) > 1 and len(rows) > MAX_STATISTIC_SAMPLES:
        rows = rows[np.random.default_rng(0).integers(len(rows), size=MAX_STATISTIC_SAMPLES)]
    table = _summarize_columns(rows.astype(np.float64))
    if feature.is_image:
        table = table[..., None, None] / 255
    return dict(zip(STATISTIC_NAMES, [*table.tolist(), [len(values)]], strict=True))


def _summarize_columns(rows: np.ndarray) -> np.ndarray:
    """(statistic, column) of the finite values. A depth map may mark its holes with NaN or infinity."""
    if np.isfinite(rows).all():
        quantiles = np.quantile(rows, list(QUANTILES.values()), axis=0)
        return np.vstack([rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0), rows.std(axis=0), quantiles])
    columns = [column[np.isfinite(column)] for column in rows.T]
    return np.hstack(
        [_summarize_columns(column[:, None] if column.size else np.zeros((1, 1))) for column in columns]
    )


def pool_statistics(episodes: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """The statistics of all episodes from those of each. Quantiles are averaged, as LeRobot averages them."""
    each = {name: np.array(episodes[name]) for name in STATISTIC_NAMES}

    def average(values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=each["count"][:, 0])

    mean = average(each["mean"])
    whole = {
        "min": each["min"].min(axis=0),
        "max": each["max"].max(axis=0),
        "mean": mean,
        "std": np.sqrt(average(each["std"] ** 2 + (each["mean"] - mean) ** 2)),
        **{name: average(each[name]) for name in QUANTILES},
        "count": each["count"].sum(axis=0),
    }
    return {name: value.tolist() for name, value in whole.items()}
