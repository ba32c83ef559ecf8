"""Read a table from a file or from memory, as rows of text that know their location for error messages."""

import logging
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, zip_longest
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from reconstruct.core.errors import InputError, check_version
from reconstruct.runtime.progress import report_if_slow
from simbridge.tables.grids import (
    MAX_ROWS,
    Grid,
    NoHeaderError,
    SkippedSheets,
    check_column_count,
    check_row_count,
    format_cell,
    list_headings,
    read_grids,
)
from simbridge.tables.writing import unescape_formula

logger = logging.getLogger(__name__)

YES_WORDS = ("1", "1.0", "1,0", "true", "yes", "y", "success", "pass", "wahr", "vrai")
NO_WORDS = ("0", "0.0", "0,0", "false", "no", "n", "falsch", "faux")
SUCCESS_WORDS = ("s", "succeeded", "successful", "passed", "✓", "✔", "✅")
FAILURE_WORDS = ("f", "failure", "fail", "failed", "unsuccessful", "✗", "✘", "❌")
OUTCOMES = dict.fromkeys(YES_WORDS + SUCCESS_WORDS, True) | dict.fromkeys(NO_WORDS + FAILURE_WORDS, False)
BLANK_WORDS = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na", "#n/a", "null", "none")
NEGATIVE_WORDS = {*BLANK_WORDS, *NO_WORDS, "nan", "ok"}

VERSION_COLUMN, FORMAT_VERSION = "format_version", 1  # For the tables that `eval` writes.
NAME_COLUMNS = ("policy", "task", "scene", "target", "destination")


class HasRows(Protocol):
    def rows(self) -> Iterable[Mapping[str, Any]]: ...


Table = str | PathLike[str] | HasRows | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class TableLayout:
    """The columns that one kind of table must have. Column names are normalized by `to_column_name`."""

    required_columns: str  # Completes "It needs ...".
    header_columns: str  # Completes "has no header with ...".
    is_header: Callable[[Collection[str]], bool]
    is_complete: Callable[[Collection[str]], bool] = lambda _: True
    is_read: Callable[[str], bool] = bool  # A column that is read must be unique.
    may_be_merged: Callable[[str], bool] = lambda _: False  # A merged cell applies to all its rows.
    is_name: Callable[[str], bool] = NAME_COLUMNS.__contains__  # A number in it is read as it is displayed.
    # Fallback tests for a header. Each is tried only if no line passes an earlier one.
    other_headers: Sequence[Callable[[Collection[str]], bool]] = ()
    is_data_sheet: Callable[[str], bool] = lambda _: False  # Such a sheet may have a fallback header.
    is_subheading: Callable[[str], bool] = lambda _: False  # Such words may form a header's second line.
    keeps_overfull_rows: bool = False  # If so, a row with too many values is marked, and not refused.

    def rank_header(self, cells: Sequence[str]) -> int | None:
        columns = list(map(to_column_name, cells))
        tests = (self.is_header, *self.other_headers)
        return next((rank for rank, is_header in enumerate(tests) if is_header(columns)), None)


@dataclass(frozen=True, slots=True)
class Row:
    place: str  # Such as "real.csv, line 3".
    cells: dict[str, str]
    sheet: str = ""
    separator: str = ""
    percentages: Collection[str] = ()  # The columns in which a workbook shows 0.7 as 70%.
    headings: Mapping[str, str] = field(default_factory=dict)  # By column, as the table spells them.
    damage: str = ""  # The error message, if the row's cells cannot be trusted.

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def list_headings(self) -> str:
        return ", ".join(filter(None, self.headings.values()))

    def is_affirmative(self, column: str) -> bool:
        """Return whether a cell holds anything other than a word for "no" or "nothing"."""
        return self[column].lower() not in NEGATIVE_WORDS

    def make_error(self, column: str, fix: str) -> InputError:
        value = f"{self[column]!r:.60}" if self[column] else "empty"
        return InputError(f"{self.place}: {column} is {value}. {fix}")

    def read_number(self, column: str) -> float:
        """Parse a cell as a finite number, with a decimal point or comma, or raise `InputError`."""
        value = self.read_number_or_nan(column)
        if math.isnan(value):
            raise self.make_error(column, "Write a number.")
        return value

    def read_number_or_nan(self, column: str) -> float:
        try:
            value = float(self[column].replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            return math.nan
        return value if math.isfinite(value) else math.nan


def read_rows(
    table: Table, layout: TableLayout, label: str = "the table", warn: Callable[[str], None] = logger.warning
) -> list[Row]:
    """Read the rows that are not empty. `label` names a table in messages if it has no file name."""
    skipped = SkippedSheets()
    label = str(table) if isinstance(table, str | PathLike) else label
    with report_if_slow(f"Reading {label}") as activity:
        grids = _read_grids(table, layout, label, skipped)
        total = sum(len(grid.lines) - 1 for grid in grids)
        check_row_count(label, total)
        rows = list(activity.count((row for grid in grids for row in _make_rows(grid, layout)), total))
    if skipped.hidden:
        warn(f"Sheets of {label} left out for being hidden: {', '.join(map(repr, skipped.hidden))}.")
    if not rows:
        under = f" under its headings {list_headings([grids[0].lines[0][1]])}" if grids else ""
        raise InputError(f"{label} has no rows{under}. Give rows with {layout.required_columns}.")
    if skipped.without_header:
        sheets = ", ".join(map(repr, skipped.without_header))
        warn(f"Sheets of {label} left out for having no header with {layout.header_columns}: {sheets}.")
    return rows


@lru_cache(maxsize=4096)
def to_column_name(heading: str) -> str:
    """Normalize a heading: "Success Rate (%)" and "successRate %" both become `success_rate_%`."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})", " ", _clean_cell(heading)).lower().replace("%", " %")
    return re.sub(r"[\s_()\[\]#*:-]+", "_", words).strip("_")


def join_first(names: Iterable[str], limit: int = 5) -> str:
    """Join the first `limit` names for a message, and say how many more there are."""
    names = list(names)
    return "; ".join(names[:limit]) + (f"; and {len(names) - limit} more" if len(names) > limit else "")


def _read_grids(table: Table, layout: TableLayout, label: str, skipped: SkippedSheets) -> list[Grid]:
    if not isinstance(table, str | PathLike):
        return list(_read_from_memory(table, label))
    try:
        return read_grids(Path(table).expanduser(), layout.rank_header, layout.is_data_sheet, skipped)
    except NoHeaderError as error:
        fix = f"Give it the columns {layout.required_columns}."
        raise InputError(f"{label} has no header with {layout.header_columns}: {error}. {fix}") from None


def _read_from_memory(table: Any, label: str) -> Iterator[Grid]:
    # An evaluation's episodes are preferred to its summary rows, because they identify the initial states.
    list_records = getattr(table, "episode_rows", None)
    if not callable(list_records):
        list_records = getattr(table, "rows", None)
    records = list_records() if callable(list_records) else table
    listed = list(islice(records, MAX_ROWS + 1)) if isinstance(records, Iterable) else [records]
    check_row_count(label, len(listed))
    for number, record in enumerate(listed, start=1):
        if not isinstance(record, Mapping):
            raise InputError(
                f"{label} is a {type(table).__name__} that does not hold rows. "
                "Give a file's path, the result of evaluate, or a list of dicts."
            )
        place = f"{label}, row {number}"
        yield Grid([(place, list(map(str, record))), (place, list(map(format_cell, record.values())))])


def _make_rows(grid: Grid, layout: TableLayout) -> Iterator[Row]:
    (place, first_line), *lines = grid.lines
    header = _clean_line(first_line, grid.displayed.get(place, {}))
    below = _clean_line(lines[0][1], {}) if lines else []
    headings, has_second_line = _join_header_lines(grid.above, header, below, layout)
    while len(headings) > 1 and not headings[-1]:
        headings.pop()
    check_column_count(place, len(headings))
    if {"policy", "task", VERSION_COLUMN} <= {*map(to_column_name, headings)}:
        _check_versions(lines, [*map(to_column_name, headings)].index(VERSION_COLUMN))
    columns = _name_columns(place, headings, layout)
    spelled = dict(zip(columns, headings, strict=True))
    names = {index for index, column in enumerate(columns) if layout.is_name(column)}
    for place, raw in lines[has_second_line:]:
        displayed = {index: text for index, text in grid.displayed.get(place, {}).items() if index in names}
        cells = _clean_line(raw, displayed)
        damage = ""
        # A workbook's cells cannot shift as CSV cells can, so those under no heading are only notes.
        if any(cells[len(columns) :]) and not grid.sheet:
            damage = (
                f"{place} has {len(cells)} values under {len(columns)} headings. "
                "Quote any value that holds the separator, such as a decimal comma."
            )
            if not layout.keeps_overfull_rows:
                raise InputError(damage)
        if any(cells[: len(columns)]) and cells != header:  # Files joined end to end repeat their header.
            cells += [""] * (len(columns) - len(cells))
            for index, text in grid.merged.get(place, {}).items():
                if index < len(columns) and layout.may_be_merged(columns[index]):
                    cells[index] = _clean_cell(text)
            named = dict(zip(columns, cells, strict=False))
            named.pop(VERSION_COLUMN, None)
            percentages = tuple(columns[i] for i in grid.percentages.get(place, ()) if i < len(columns))
            if any(named.values()):
                yield Row(place, named, grid.sheet, grid.separator, percentages, spelled, damage)


def _join_header_lines(
    above: Sequence[str], header: list[str], below: list[str], layout: TableLayout
) -> tuple[list[str], bool]:
    """Merge a two-line header, such as tasks above `sim` and `real`. Also return whether `below` was used."""

    def has_subheadings(cells: Sequence[str]) -> bool:
        return sum(layout.is_subheading(to_column_name(cell)) for cell in cells) > 1

    def join(upper: Sequence[str], lower: Sequence[str]) -> list[str]:
        joined, group = [], ""
        for top, bottom in zip_longest(upper, lower, fillvalue=""):
            group = top or group
            is_alone = not bottom or layout.is_name(to_column_name(bottom))
            joined.append((bottom or top) if is_alone else f"{group} {bottom}".strip())
        return joined

    if has_subheadings(below) and all(layout.is_subheading(to_column_name(cell)) for cell in below if cell):
        return join(header, below), True
    has_name = any(
        cell and layout.is_name(to_column_name(top)) for top, cell in zip(header, below, strict=False)
    )
    words = [cell for cell in below if cell[:1].isalpha()]
    if has_subheadings(header) and "" in header and not has_name and len(set(words)) < len(words):
        return join(header, below), True
    above, filled = _clean_line(above, {}), [cell for cell in header if cell]
    repeats = len(set(filled)) < len(filled)
    if repeats and sum(map(bool, above)) > 1 and (has_subheadings(above) or has_subheadings(header)):
        return join(above, header), False
    return list(header), False


def _name_columns(place: str, headings: Sequence[str], layout: TableLayout) -> list[str]:
    """Return the column names. A repeated name is refused if `layout` reads it, and otherwise numbered."""
    columns: list[str] = []
    for index, column in enumerate(map(to_column_name, headings)):
        if column in columns and layout.is_read(column):
            listed = list_headings([headings])
            raise InputError(f"{place} has more than one {column} column, among {listed}. Keep one.")
        columns.append(f"{column}_{index}" if column and column in columns else column)
    if layout.rank_header(headings) is None or not layout.is_complete(columns):
        raise InputError(
            f"{place} has the columns {list_headings([headings])}. It needs {layout.required_columns}."
        )
    return columns


def _check_versions(lines: Sequence[tuple[str, list[str]]], index: int) -> None:
    for place, cells in lines:
        cell = _clean_cell(cells[index]) if index < len(cells) else ""
        whole = re.fullmatch(r"([0-9]{1,99})([.,]0*)?", cell)
        if whole and int(whole[1]) > FORMAT_VERSION:
            check_version(place, int(whole[1]), FORMAT_VERSION)


def _clean_line(cells: Sequence[str], displayed: Mapping[int, str]) -> list[str]:
    cleaned = list(map(_clean_cell, cells))
    for index, text in displayed.items():
        cleaned[index] = text
    return cleaned


def _clean_cell(cell: str) -> str:
    """Normalize whitespace and Unicode, and remove zero-width characters and formula escapes."""
    if cell.isascii() and cell.isprintable() and " " not in cell and "'" not in cell:
        return cell
    visible = re.sub("[\ufeff\u200b\ufe0f]", "", unicodedata.normalize("NFC", cell))
    return unescape_formula(" ".join(visible.split()))
