"""Order a scan's files by the dates, timestamps or counters in their names, and pair two streams of files."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.timeline import associate_timestamps, pair_nearest

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
SECONDS_PER_DAY = 86_400

_YEAR = r"(?P<year>(?:19|20)\d\d)"
_SHORT_YEAR = r"(?P<year>(?:19|20)?\d\d)"
_MONTH = rf"(?P<month>\d\d|(?:{'|'.join(MONTHS)})[a-z]*)"
_DAY = r"(?P<day>\d\d)"
_TIME = r"(?P<hour>\d\d)\D?(?P<minute>\d\d)\D?(?P<second>\d\d)"
_END = r"(?:(?P<point>\D?)(?P<fraction>\d{1,9}))?(?!\d)(?:\W?_?(?P<half>[ap])m(?![a-z]))?"
# If several layouts fit all names, the one that gives the shortest recording is used. That tells the day from
# the month only in a recording that runs past midnight.
DATE_LAYOUTS = (
    rf"{_YEAR}\D?{_MONTH}\D?{_DAY}\D{{0,4}}{_TIME}",
    rf"{_DAY}\D?{_MONTH}\D?{_SHORT_YEAR}\D{{1,4}}{_TIME}",
    rf"{_MONTH}\D?{_DAY}\D{{0,2}}{_SHORT_YEAR}\D{{1,4}}{_TIME}",
    rf"{_SHORT_YEAR}\D?{_MONTH}\D?{_DAY}\D{{1,4}}{_TIME}",
    rf"{_MONTH}\D{_DAY}\D{_TIME}\D{_YEAR}",  # As C's `ctime` writes it.
)
# Without a date, only separators tell a time from a counter.
TIME_OF_DAY = r"(?<!\d\D)(?P<hour>\d\d)(?P<mark>[-_:.])(?P<minute>\d\d)(?P=mark)(?P<second>\d\d)(?!\d)"

ARRAY_SUFFIXES = (".npy", ".npz", ".exr")
COPY_SUFFIX = r"\(\d+\)$| copy( \d+)?$"  # File managers add this to a duplicate's name.
MAX_COUNTER_DIGITS = 15  # A float holds that many exactly.
COUNTER_LIMITS = (999, 9999, 65_535, 99_999, 235_959, 999_999)
MAX_WRAP_STEPS = 3

SECONDS_AND_NANOSECONDS = r"(?<!\d)(1\d{9})[._-](\d{1,9})(?!\d)"
# Patterns of timestamps, with their units. Redwood's names hold an index and microseconds. The others count
# from 1970.
CLOCK_UNITS_S = {
    r"(?<=^\d{7}-)\d{12}": 1e-6,
    r"1\d{12}(?:\.\d+)?": 1e-3,
    r"1\d{15}(?:\.\d+)?": 1e-6,
    r"1\d{18}": 1e-9,
}
DECIMAL = r"\d+\.\d+"
MIN_MILLISECOND_STEP = 8.0  # Decimals that step by this much are milliseconds, unless they count from 1970.
EPOCH_SECONDS = (1e9, 2e9)


class FrameKeys(NamedTuple):
    """The files of each stream, such as color or depth, keyed by timestamp or frame counter."""

    streams: list[dict[float, Path]]
    are_times: bool  # Whether the keys are seconds. Otherwise they are counters.


class _Dates(NamedTuple):
    seconds: list[float]
    has_fractions: bool


def key_frames(*streams: Sequence[Path]) -> FrameKeys:
    """Key the files of several streams, such as color and depth, by the times or counters in their names.

    Raises:
        InputError: If two files of one stream have the same number.
    """
    # If every name has a copy's suffix, as after a bulk rename, no file is treated as a copy.
    originals = [
        [path for path in paths if not re.search(COPY_SUFFIX, path.stem.lower())] or list(paths)
        for paths in streams
    ]
    names = [path.stem for paths in originals for path in paths]
    times = parse_times(names, [len(paths) for paths in originals])
    streams_by_key = list(map(_index_by_key, originals, times or _parse_counters(originals)))
    # Dates in whole seconds are too coarse to interpolate poses at, so they serve as counters.
    is_coarse = (dates := _parse_dates_in_names(names)) is not None and not dates.has_fractions
    return FrameKeys(streams_by_key, times is not None and not is_coarse)


def parse_times(names: list[str], counts: list[int]) -> list[list[float]] | None:
    """Parse file names as times in seconds, grouped into streams of `counts` names. None if any has none."""
    for parse in (_parse_date_seconds, _parse_ros_stamps, _parse_clock, _parse_decimals) if names else ():
        if (times := parse(names)) is None:
            continue
        streams = [part.tolist() for part in np.split(np.array(times), np.cumsum(counts)[:-1])]
        stems = np.split(np.array(names), np.cumsum(counts)[:-1])
        # A time that several frames share is the session's start, and a counter follows it.
        if all(len(set(stream)) == len(set(stem)) for stream, stem in zip(streams, stems, strict=True)):
            if parse is _parse_decimals and _are_milliseconds(max(streams, key=len)):
                return [[time / 1000 for time in stream] for stream in streams]
            return streams
    return None


def pair_keys(
    depths: Sequence[float],
    others: Sequence[float],
    kind: str,
    warnings: list[BuildWarning],
    *,
    are_times: bool,
) -> dict[float, float]:
    """Map each depth key (a time or a frame number) to the matching key in `others`, where there is one.

    Both lists of keys must be sorted. An inexact pairing is reported in `warnings`, where `kind` names the
    stream of `others`.
    """
    if not depths or not others:
        return {}
    shorter = min(len(depths), len(others))
    if are_times:
        pairs = associate_timestamps(depths, others, warnings, kind)
        if 2 * len(pairs) < shorter and len(depths) == len(others):
            text = f"Depth and {kind} have different clocks, so they are paired in order."
            warnings.append(BuildWarning("frame_pairing", text))
            return dict(zip(depths, others, strict=True))
        return pairs
    pairs = {number: number for number in set(depths) & set(others)}
    start = others[0] - depths[0]
    is_shifted = start != 0 and len(depths) == len(others) > 2 and np.ptp(np.subtract(depths, others)) == 0
    if not is_shifted and 1 < shorter != len(pairs):  # The numbers may be the readings of a clock.
        step = min(np.median(np.diff(depths)), np.median(np.diff(others)))
        pairs = pair_nearest(depths, others, 0.49 * step)
    if is_shifted or 2 * len(pairs) < shorter:
        shifted = {number: number + start for number in set(depths) & {other - start for other in others}}
        if len(shifted) < shorter and len(depths) == len(others):
            shifted = dict(zip(depths, others, strict=True))
        if len(shifted) > max(len(pairs), 2):
            problem = f"Depth is numbered from {depths[0]:.0f} and {kind} from {others[0]:.0f}"
            warnings.append(BuildWarning("frame_pairing", f"{problem}, so they are paired in order."))
            return shifted
    return pairs


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def _parse_dates_in_names(names: list[str]) -> _Dates | None:
    """Return the time in each name, or None unless all have one and the times span more than one second."""
    readings = [dates for layout in DATE_LAYOUTS if (dates := _parse_date_layout(names, layout))]
    if readings:
        return min(readings, key=lambda dates: np.ptp(dates.seconds))
    dates = _parse_date_layout(names, TIME_OF_DAY)
    return dates and dates._replace(seconds=_continue_past_midnight(dates.seconds))


def _parse_date_layout(names: list[str], layout: str) -> _Dates | None:
    pattern = re.compile(rf"(?<!\d){layout}{_END}")
    fields = []
    whole_seconds = []
    for name in names:
        if (match := pattern.search(name.lower())) is None:
            return None
        fields.append(match.groupdict(""))
        try:
            whole_seconds.append(_count_seconds(fields[-1]))
        except ValueError:
            return None
    if len(set(whole_seconds)) < 2:
        return None
    # Milliseconds after an underscore are often not padded, whereas a decimal drops its last zeros.
    digits = max(len(date["fraction"]) for date in fields)
    fractions = [
        int(date["fraction"] or 0) / 10 ** (len(date["fraction"]) if date["point"] in (".", ",") else digits)
        for date in fields
    ]
    return _Dates(np.add(whole_seconds, fractions).tolist(), digits > 0)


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
    """Add a day to the times of day that follow midnight, which shows as a gap of over 20 hours."""
    ordered = np.sort(seconds)
    gaps = np.diff(ordered)
    if gaps.max() < 20 * 3600:
        return seconds
    return [time + SECONDS_PER_DAY * bool(time <= ordered[gaps.argmax()]) for time in seconds]


def _search_all(pattern: str, names: list[str]) -> list[re.Match[str]] | None:
    matches = [match for name in names if (match := re.search(pattern, name))]
    return matches if len(matches) == len(names) else None


def _parse_date_seconds(names: list[str]) -> list[float] | None:
    return None if (dates := _parse_dates_in_names(names)) is None else dates.seconds


def _parse_ros_stamps(names: list[str]) -> list[float] | None:
    """Parse a ROS stamp in each name as seconds, or return None. Nanoseconds may lack zero padding."""
    matches = _search_all(SECONDS_AND_NANOSECONDS, names)
    if matches is None or max(len(match[2]) for match in matches) < 9:
        return None
    if any(re.search(r"\.0\d{0,7}$", match[0]) and int(match[2]) for match in matches):
        return None  # A fraction with a leading zero and under nine digits is a decimal, not nanoseconds.
    return [int(match[1]) + int(match[2]) / 1e9 for match in matches]


def _parse_clock(names: list[str]) -> list[float] | None:
    for pattern, unit in CLOCK_UNITS_S.items():
        if matches := _search_all(rf"(?<![\d.])(?:{pattern})(?!\d)", names):
            return [float(match[0]) * unit for match in matches]
    return None


def _parse_decimals(names: list[str]) -> list[float] | None:
    """Parse a decimal number in each name, ignoring dotted dates and the seconds of a time of day."""
    matches = _search_all(rf"(?<!\d)(?<!\d\.)(?!(?<=\d\D\d\d\D)\d\d\.){DECIMAL}(?!\.?\d)", names)
    return None if matches is None else [float(match[0]) for match in matches]


def _are_milliseconds(times: list[float]) -> bool:
    if len(times) < 2 or EPOCH_SECONDS[0] < times[0] < EPOCH_SECONDS[1]:
        return False
    return bool(np.median(np.diff(sorted(times))) >= MIN_MILLISECOND_STEP)


def _parse_counters(streams: list[list[Path]]) -> list[list[float]]:
    """Return each file's frame number: the number that varies among the names, or else the name's rank."""
    numbers = [_list_varying_numbers([path.stem for path in paths]) for paths in streams]
    if all(len(parts) == 1 for stream in numbers for parts in stream):
        return _unwrap_counter(
            [[float(parts[0] % 10**MAX_COUNTER_DIGITS) for parts in stream] for stream in numbers]
        )
    for position in (0, -1):
        columns = [[parts[position] for parts in stream] for stream in numbers]
        is_counter = all(map(_is_counter, columns, numbers))
        if is_counter and max(max(column, default=0) for column in columns) < 10**MAX_COUNTER_DIGITS:
            return [[float(number) for number in column] for column in columns]
    # Streams whose names vary in different places are ranked each on its own.
    together = len({len(stream[0]) for stream in numbers if stream}) == 1
    shared = {parts for stream in numbers for parts in stream}
    keys = []
    for stream in numbers:
        ranks = {parts: float(rank) for rank, parts in enumerate(sorted(shared if together else set(stream)))}
        keys.append([ranks[parts] for parts in stream])
    return keys


def _unwrap_counter(streams: list[list[float]]) -> list[list[float]]:
    """Unwrap frame numbers that overflowed, as from 9999 to 0000, or times from 235959 to 000000."""
    numbers = np.unique([number for stream in streams for number in stream])
    if len(numbers) < 4:
        return streams
    steps = np.diff(numbers)
    last_low, median_step = numbers[steps.argmax()], np.median(steps)
    for last_value in COUNTER_LIMITS:
        step_over_limit = numbers[0] + last_value + 1 - numbers[-1]
        if numbers[-1] <= last_value < 2 * steps.max() and step_over_limit <= MAX_WRAP_STEPS * median_step:
            return [[key + (last_value + 1 if key <= last_low else 0) for key in keys] for keys in streams]
    return streams


def _is_counter(column: list[int], numbers: list[tuple[int, ...]]) -> bool:
    """Tell whether `column`, one number per name, increases when names are sorted by all their `numbers`."""
    by_name = dict(zip(numbers, column, strict=True))
    return bool((np.diff([by_name[parts] for parts in sorted(by_name)]) > 0).all())


def _list_varying_numbers(names: list[str]) -> list[tuple[int, ...]]:
    numbers = [tuple(int(digits[:40]) for digits in re.findall(r"\d+", name)) or (0,) for name in names]
    if len({len(parts) for parts in numbers}) != 1:
        # Compare from the end, where every name has a number.
        shortest = min(map(len, numbers), default=1)
        numbers = [parts[-shortest:] for parts in numbers]
    varying = [position for position, column in enumerate(zip(*numbers, strict=True)) if len(set(column)) > 1]
    return [tuple(parts[position] for position in varying or [-1]) for parts in numbers]


def _index_by_key(paths: list[Path], keys: list[float]) -> dict[float, Path]:
    by_key: dict[float, Path] = {}
    # An array file takes precedence over an image of the same name, which is its preview.
    for path, key in sorted(zip(paths, keys, strict=True), key=lambda pair: is_array_file(pair[0])):
        if key in by_key and by_key[key].stem != path.stem:
            raise InputError(
                f"{by_key[key]} and {path.name} have the same frame number. Remove or rename one."
            )
        by_key[key] = path
    return dict(sorted(by_key.items()))
