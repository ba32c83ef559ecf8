"""Tables, from files or from memory, as rows of text that know where they came from."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from reconstruct.errors import InputError

DELIMITERS = (",", ";", "\t")
NAME_COLUMNS = ("policy", "task")
KNOWN_COLUMNS = (*NAME_COLUMNS, "domain", "successes", "trials", "success_rate", "success")
LAYOUT = "policy, task, and either successes and trials, or success_rate, or success (a row per trial)"


class HasRows(Protocol):
    def rows(self) -> Iterable[Mapping[str, Any]]: ...


Table = str | PathLike[str] | HasRows | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Row:
    place: str  # Such as "real.csv, line 3".
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def refusal(self, column: str, fix: str) -> InputError:
        value = f"{self[column]!r:.60}" if self[column] else "empty"
        return InputError(f"{self.place}: {column} is {value}. {fix}")


def read_rows(table: Table, label: str) -> list[Row]:
    """The rows that are not empty. `label` names a table that has no file name."""
    if isinstance(table, str | PathLike):
        label, rows = str(table), _file_rows(Path(table).expanduser())
    else:
        rows = _memory_rows(table, label)
    if not rows:
        raise InputError(f"{label} has no rows of results. Give rows with {LAYOUT}.")
    return rows


def _memory_rows(table: Any, label: str) -> list[Row]:
    records = table.rows() if callable(getattr(table, "rows", None)) else table
    rows = []
    for number, record in enumerate(records if isinstance(records, Iterable) else [records], start=1):
        if not isinstance(record, Mapping):
            raise InputError(
                f"{label} is a {type(table).__name__} that does not hold rows. "
                "Give a CSV file's path, the result of evaluate, or a list of dicts."
            )
        place = f"{label}, row {number}"
        columns = _columns([str(key) for key in record], place)
        cells = ("" if value is None else _clean(str(value)) for value in record.values())
        rows.append(Row(place, dict(zip(columns, cells, strict=True))))
    return rows


def _file_rows(path: Path) -> list[Row]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a CSV file.") from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    (header_line, header), *lines = _from_header(path, text)
    columns = _columns(header, f"{path}, line {header_line}")
    while not columns[-1]:
        columns.pop()
    rows = []
    for number, cells in lines:
        place = f"{path}, line {number}"
        if any(cells[len(columns) :]):
            raise InputError(
                f"{place} has {len(cells)} values under {len(columns)} headings. "
                "Quote any value that holds the separator, such as a decimal comma."
            )
        if any(cells) and cells != header:  # Files that were joined end to end repeat their header.
            rows.append(Row(place, dict(zip(columns, cells, strict=False))))
    return rows


def _from_header(path: Path, text: str) -> list[tuple[int, list[str]]]:
    """Numbered lines of cells from the header on. The separator is the one that reveals the header."""
    lines = text.split("\n")
    for start, line in enumerate(lines):
        for delimiter in DELIMITERS:
            if set(NAME_COLUMNS) <= {_column_name(cell.replace('"', "")) for cell in line.split(delimiter)}:
                return _parse(path, lines[start:], start + 1, delimiter)
    first = text.strip().partition("\n")[0]
    found = f"it starts with {first[:80]!r}" if first else "it is empty"
    raise InputError(f"{path} has no header with policy and task: {found}. Give it the columns {LAYOUT}.")


def _parse(path: Path, lines: list[str], first: int, delimiter: str) -> list[tuple[int, list[str]]]:
    # Strict, or a quote that is never closed would swallow every later row in silence.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    parsed = []
    number = first
    try:
        for cells in reader:
            parsed.append((number, [_clean(cell) for cell in cells]))
            number = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {number} is not valid CSV ({error}). Check its quotes.") from error
    return parsed


def _columns(headings: Sequence[str], place: str) -> list[str]:
    columns = [_column_name(heading) for heading in headings]
    for column in KNOWN_COLUMNS:
        if columns.count(column) > 1:
            raise InputError(f"{place} has more than one {column} column. Keep one.")
    present = set(columns)
    has_results = {"successes", "trials"} <= present or {"success_rate", "success"} & present
    if not has_results or not present.issuperset(NAME_COLUMNS):
        raise InputError(f"{place} has the columns {', '.join(headings)}. It needs {LAYOUT}.")
    return columns


def _column_name(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", _clean(heading).lower())


def _clean(cell: str) -> str:
    """Without differences that cannot be seen: kinds of space, zero-width marks, ways to write an accent."""
    visible = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFC", cell))
    return " ".join(visible.split())
