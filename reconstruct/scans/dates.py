"""Read the dates, or the times of day, in the names of a scan's files."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
SECONDS_PER_DAY = 86_400

_YEAR = r"(?P<year>(?:19|20)\d\d)"
_SHORT_YEAR = r"(?P<year>(?:19|20)?\d\d)"
_MONTH = rf"(?P<month>\d\d|(?:{'|'.join(MONTHS)})[a-z]*)"
_DAY = r"(?P<day>\d\d)"
_TIME = r"(?P<hour>\d\d)\D?(?P<minute>\d\d)\D?(?P<second>\d\d)"
_END = r"(?:(?P<point>\D?)(?P<fraction>\d{1,9}))?(?!\d)(?:\W?_?(?P<half>[ap])m(?![a-z]))?"
# Of the layouts that all names fit, the one that gives the shortest recording is taken. Where the day and the
# month could be exchanged, that decides only for a recording that runs past midnight.
DATE_LAYOUTS = (
    rf"{_YEAR}\D?{_MONTH}\D?{_DAY}\D{{0,4}}{_TIME}",
    rf"{_DAY}\D?{_MONTH}\D?{_SHORT_YEAR}\D{{1,4}}{_TIME}",
    rf"{_MONTH}\D?{_DAY}\D{{0,2}}{_SHORT_YEAR}\D{{1,4}}{_TIME}",
    rf"{_SHORT_YEAR}\D?{_MONTH}\D?{_DAY}\D{{1,4}}{_TIME}",
    rf"{_MONTH}\D{_DAY}\D{_TIME}\D{_YEAR}",  # As C's `ctime` writes it.
)
# Without a date, only separators tell a time from a counter.
TIME_OF_DAY = r"(?<!\d\D)(?P<hour>\d\d)(?P<mark>[-_:.])(?P<minute>\d\d)(?P=mark)(?P<second>\d\d)(?!\d)"


class _Dates(NamedTuple):
    seconds: list[float]
    has_fractions: bool


def _parse_dates_in_names(names: list[str]) -> _Dates | None:
    """Return the time in each name, or None unless all have one and the times span more than one second."""
    readings = [dates for layout in DATE_LAYOUTS if (dates := _parse_date_layout(names, layout))]
    if readings:
        return min(readings, key=lambda dates: np.ptp(dates.seconds))
    dates = _parse_date_layout(names, TIME_OF_DAY)
    return dates and dates._replace(seconds=_continue_past_midnight(dates.seconds))


def _parse_date_layout(names: list[str], layout: str) -> _Dates | None:
    pattern, fields, wholes = re.compile(rf"(?<!\d){layout}{_END}"), [], []
    for name in names:
        if (match := pattern.search(name.lower())) is None:
            return None
        fields.append(match.groupdict(""))
        try:
            wholes.append(_count_seconds(fields[-1]))
        except ValueError:
            return None
    if len(set(wholes)) < 2:
        return None
    # Milliseconds after an underscore are often not padded, whereas a decimal drops its last zeros.
    digits = max(len(own["fraction"]) for own in fields)
    fractions = [
        int(own["fraction"] or 0) / 10 ** (len(own["fraction"]) if own["point"] in (".", ",") else digits)
        for own in fields
    ]
    return _Dates(np.add(wholes, fractions).tolist(), digits > 0)


def _count_seconds(fields: dict[str, str]) -> float:
    year, day = int(fields.get("year", 1970)), int(fields.get("day", 1))
    month = fields.get("month", "1")
    hour = int(fields["hour"])
    return datetime(
        year + 2000 if year < 100 else year,
        int(month) if month.isdigit() else MONTHS.index(month[:3]) + 1,
        day,
        hour % 12 + 12 * (fields["half"] == "p") if fields["half"] else hour,
        int(fields["minute"]),
        int(fields["second"]),
        tzinfo=UTC,
    ).timestamp()


def _continue_past_midnight(seconds: list[float]) -> list[float]:
    """Move the morning to the next day if no frame was taken for over 20 hours after it."""
    ordered = np.sort(seconds)
    gaps = np.diff(ordered)
    if gaps.max() < 20 * 3600:
        return seconds
    return [time + SECONDS_PER_DAY * bool(time <= ordered[gaps.argmax()]) for time in seconds]
