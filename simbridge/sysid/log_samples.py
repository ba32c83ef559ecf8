"""The numbers in a log's rows, in SI units, without the rows that a logger spoiled."""

import logging
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.units import SECONDS_PER_UNIT
from simbridge.tables.rows import Row, join_first

logger = logging.getLogger(__name__)

TIME_COLUMNS = ("t", "time", "timestamp", "stamp")
MAX_BAD_SHARE = 1 / 3  # With more bad rows than this, the fault is the log's and not a row's.
MAX_OUTLIER_SHARE = 0.02  # Of the rows with a value that cannot be true. More suggest a wrong unit.


def find_column(
    columns: Collection[str], name: str, units: Mapping[str, float]
) -> tuple[str, float | None] | None:
    """The column with this name, alone or followed by one of the units, and that unit's size in SI units."""
    if name in columns:
        return name, None
    return next(
        ((f"{name}_{unit}", size) for unit, size in units.items() if f"{name}_{unit}" in columns), None
    )


def find_time_column(columns: Collection[str]) -> tuple[str, float | None] | None:
    return next(filter(None, (find_column(columns, name, SECONDS_PER_UNIT) for name in TIME_COLUMNS)), None)


class LogSamples:
    """The rows of one log. Rows that are found to be bad are marked, and `report` then counts them."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.is_good = np.array([not row.damage for row in rows])
        self._skipped = {"with too many values": np.flatnonzero(~self.is_good).tolist()}
        if (~self.is_good).mean() > MAX_BAD_SHARE:
            raise InputError(rows[int(self.is_good.argmin())].damage)

    def read_numbers(self, column: str) -> np.ndarray:
        """A value for each row. Where there is none it is NaN, and the row is skipped."""
        values = np.array([row.read_number_or_nan(column) for row in self.rows])
        self.skip(np.isnan(values), "without a number", column, "Write a number.")
        return values

    def read_times(self, runs: Sequence[np.ndarray]) -> np.ndarray:
        """In seconds. Within each run, given by its rows' indices, the times of the good rows then rise.

        Call this last, so that of two rows with one time a good one is kept.
        """
        column, seconds = find_time_column(self.rows[0].cells) or (TIME_COLUMNS[0], None)
        times = self.read_numbers(column) * (seconds or 1.0)
        repeats, out_of_order = np.zeros((2, len(times)), bool)
        for run in runs:
            good = run[self.is_good[run]]
            repeats[good[1:]] = np.diff(times[good]) == 0
            good = good[~repeats[good]]
            out_of_order[np.delete(good, _find_longest_increasing_subsequence(times[good]))] = True
        self.skip(repeats, "with a repeated time", column, "", max_share=1.0)
        self.skip(out_of_order, "out of order", column, "Time must rise. Sort the rows, or split the runs.")
        return times

    def skip(
        self, is_bad: np.ndarray, reason: str, column: str, fix: str, max_share: float = MAX_BAD_SHARE
    ) -> None:
        """Mark rows as bad.

        Raises:
            InputError: They are several, and over `max_share` of the rows.
        """
        new = np.flatnonzero(is_bad & self.is_good)
        self.is_good[new] = False
        share = is_bad.mean()
        if len(new) > 1 and share > max_share:
            raise self.rows[new[0]].make_error(column, f"{fix} {share:.0%} of the rows are like this.")
        self._skipped.setdefault(reason, []).extend(new.tolist())

    def report(self, log: object) -> None:
        counts = []
        for reason, indices in self._skipped.items():
            if indices:
                places = [self.rows[index].place.rpartition(", ")[2] for index in sorted(indices)]
                counts.append(f"{len(indices)} {reason} ({join_first(places, 3)})")
        if counts:
            bad = int((~self.is_good).sum())
            logger.warning(
                "Skipped %d of the %d rows of %s: %s.", bad, len(self.rows), log, ", ".join(counts)
            )


def _find_longest_increasing_subsequence(times: np.ndarray) -> np.ndarray:
    """The indices of the longest subsequence that rises, so that one wild time costs only its own row."""
    if (np.diff(times) > 0).all():
        return np.arange(len(times))
    values = (-times[::-1]).tolist()  # From the end, so that of two choices the earlier rows are kept.
    ends: list[float] = []
    end_indices: list[int] = []
    previous = []
    for index, value in enumerate(values):
        length = bisect_left(ends, value)
        previous.append(end_indices[length - 1] if length else -1)
        ends[length : length + 1] = [value]
        end_indices[length : length + 1] = [index]
    chain = [end_indices[-1]]
    while previous[chain[-1]] >= 0:
        chain.append(previous[chain[-1]])
    return len(times) - 1 - np.array(chain)
