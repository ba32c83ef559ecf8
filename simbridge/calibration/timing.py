"""The times of a log's rows."""

from collections.abc import Sequence

import numpy as np

from simbridge.tables.rows import Row

TIME_COLUMNS = ("t", "t_s", "time", "time_s", "timestamp")


def times_of(rows: Sequence[Row]) -> np.ndarray:
    """In seconds from the first."""
    column = next(name for name in TIME_COLUMNS if name in rows[0].cells)
    times = np.array([row.number(column) for row in rows])
    if (stalled := np.diff(times) <= 0).any():
        raise rows[int(stalled.argmax()) + 1].refusal(
            column, "Time must rise. Sort the rows, or split the runs."
        )
    return np.asarray(times - times[0])
