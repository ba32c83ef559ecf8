"""Tables, from files or from memory, as rows of text that know where they came from."""

import logging
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from reconstruct.errors import InputError
from reconstruct.versions import check_version
from simbridge.tables.grids import Grid, NoHeaderError, read_grids, text_of
from simbridge.tables.writing import unguarded

logger = logging.getLogger(__name__)

YES = ("1", "1.0", "1,0", "true", "yes", "y", "success", "pass", "wahr", "vrai")
NO = ("0", "0.0", "0,0", "false", "no", "n", "failure", "fail", "falsch", "faux")
OUTCOMES = dict.fromkeys(YES, True) | dict.fromkeys(NO, False)
BLANKS = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na", "#n/a", "null", "none")
DENIALS = {*BLANKS, *NO, "nan", "ok"} - {"failure", "fail"}

VERSION_COLUMN, FORMAT_VERSION = "format_version", 1  # Of the tables that `eval` writes.


class HasRows(Protocol):
    def rows(self) -> Iterable[Mapping[str, Any]]: ...


Table = str | PathLike[str] | HasRows | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Layout:
    """What a kind of table must have. Columns are named as `column_name` gives them."""

    described: str  # Completes "It needs ...".
    marks: str  # Completes "has no header with ...".
    is_header: Callable[[Collection[str]], bool]
    is_whole: Callable[[Collection[str]], bool] = lambda _: True
    is_read: Callable[[str], bool] = bool  # Such a column may not come twice.
    may_be_merged: Callable[[str], bool] = lambda _: False  # Such a cell holds for every row that it spans.


@dataclass(frozen=True)
class Row:
    place: str  # Such as "real.csv, line 3".
    cells: dict[str, str]
    sheet: str = ""
    separator: str = ""
    percentages: Collection[str] = ()  # The columns in which a workbook shows 0.7 as 70%.

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def affirms(self, column: str) -> bool:
        """Whether it holds anything but a way to say no or nothing."""
        return self[column].lower() not in DENIALS

    def refusal(self, column: str, fix: str) -> InputError:
        value = f"{self[column]!r:.60}" if self[column] else "empty"
        return InputError(f"{self.place}: {column} is {value}. {fix}")

    def number(self, column: str) -> float:
        """With a decimal point or comma."""
        try:
            value = float(self[column].replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.refusal(column, "Write a number.")
        return value


def read_rows(
    table: Table, layout: Layout, label: str = "the table", warn: Callable[[str], None] = logger.warning
) -> list[Row]:
    """The rows that are not empty. `label` names a table that has no file name."""
    skipped: list[str] = []
    if isinstance(table, str | PathLike):
        label = str(table)
        try:
            grids = read_grids(
                Path(table).expanduser(), lambda cells: layout.is_header([*map(column_name, cells)]), skipped
            )
        except NoHeaderError as found:
            raise InputError(
                f"{label} has no header with {layout.marks}: {found}. Give it the columns {layout.described}."
            ) from None
    else:
        grids = list(_from_memory(table, label))
    rows = [row for grid in grids for row in _rows(grid, layout)]
    if not rows:
        raise InputError(f"{label} has no rows. Give rows with {layout.described}.")
    if skipped:
        sheets = ", ".join(map(repr, skipped))
        warn(f"Sheets of {label} left out for having no header with {layout.marks}: {sheets}.")
    return rows


def column_name(heading: str) -> str:
    """Spelled as ours are: "Success Rate (%)" and "successRate %" are both `success_rate_%`."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})", " ", _clean(heading)).lower().replace("%", " %")
    return re.sub(r"[\s_()\[\]#*:-]+", "_", words).strip("_")


def some(names: Sequence[str], most: int = 5) -> str:
    return "; ".join(names[:most]) + (f"; and {len(names) - most} more" if len(names) > most else "")


def _from_memory(table: Any, label: str) -> Iterator[Grid]:
    # An evaluation's episodes say all that its rows do, and which start each had.
    methods = (getattr(table, name, None) for name in ("episode_rows", "rows"))
    records = next((method() for method in methods if callable(method)), table)
    for number, record in enumerate(records if isinstance(records, Iterable) else [records], start=1):
        if not isinstance(record, Mapping):
            raise InputError(
                f"{label} is a {type(table).__name__} that does not hold rows. "
                "Give a file's path, the result of evaluate, or a list of dicts."
            )
        place = f"{label}, row {number}"
        yield Grid([(place, list(map(str, record))), (place, list(map(text_of, record.values())))])


def _rows(grid: Grid, layout: Layout) -> Iterator[Row]:
    (place, headings), *lines = grid.lines
    columns = list(map(column_name, headings))
    if {"policy", "task", VERSION_COLUMN} <= {*columns}:
        _check_versions(lines, columns.index(VERSION_COLUMN))
    for column in columns:
        if layout.is_read(column) and columns.count(column) > 1:
            raise InputError(f"{place} has more than one {column} column. Keep one.")
    if not (layout.is_header(columns) and layout.is_whole(columns)):
        found = ", ".join(filter(None, map(_clean, headings)))
        raise InputError(f"{place} has the columns {found}. It needs {layout.described}.")
    while not columns[-1] and len(columns) > 1:
        columns.pop()
    header = list(map(_clean, headings))
    for place, raw in lines:
        cells = list(map(_clean, raw))
        # In a workbook, cells cannot have slipped, so those under no heading are notes.
        if any(cells[len(columns) :]) and not grid.sheet:
            raise InputError(
                f"{place} has {len(cells)} values under {len(columns)} headings. "
                "Quote any value that holds the separator, such as a decimal comma."
            )
        if any(cells[: len(columns)]) and cells != header:  # Files joined end to end repeat their header.
            for index, text in grid.merged.get(place, {}).items():
                if index < len(columns) and layout.may_be_merged(columns[index]):
                    cells[index] = _clean(text)
            named = {name: cell for name, cell in zip(columns, cells, strict=False) if name != VERSION_COLUMN}
            percentages = [columns[i] for i in grid.percentages.get(place, ()) if i < len(columns)]
            if any(named.values()):
                yield Row(place, named, grid.sheet, grid.separator, percentages)


def _check_versions(lines: Sequence[tuple[str, list[str]]], index: int) -> None:
    for place, cells in lines:
        whole = re.fullmatch(r"([0-9]{1,99})([.,]0*)?", _clean(cells[index])) if index < len(cells) else None
        if whole and int(whole[1]) > FORMAT_VERSION:
            check_version(place, int(whole[1]), FORMAT_VERSION)


def _clean(cell: str) -> str:
    """Without differences that cannot be seen: kinds of space, zero-width marks, ways to write an accent."""
    visible = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFC", cell))
    return unguarded(" ".join(visible.split()))
