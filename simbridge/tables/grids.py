"""A file's cells as text, from its header on: separated text, XLSX workbooks and JSON."""

import csv
import gzip
import json
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import chardet

from reconstruct.errors import InputError

DELIMITERS = (",", ";", "\t", "|")
# Code pages that a few letters tell apart. With 1250 among them, French and Spanish names are misread.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1251", "cp932", "gb18030")
GZIP, ZIP, OLD_OFFICE = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"

IsHeader = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Grid:
    """Lines of cells, each with its place, such as "real.csv, line 3". The first is the header."""

    lines: list[tuple[str, list[str]]]
    sheet: str = ""
    separator: str = ""
    # Of a workbook, by place: the columns whose number shows as a percentage, and the text of those that are
    # merged with a cell above.
    percentages: dict[str, list[int]] = field(default_factory=dict)
    merged: dict[str, dict[int, str]] = field(default_factory=dict)


class NoHeaderError(LookupError):
    """The message says what was found instead."""


def read_grids(path: Path, is_header: IsHeader, skipped: list[str]) -> list[Grid]:
    """One for each sheet that has a header, or for each record in JSON. The content decides the format.

    The names of the other sheets that hold anything are added to `skipped`.
    """
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(GZIP) else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a CSV, XLSX or JSON file.") from error
    if data.startswith(OLD_OFFICE):
        raise InputError(f"{path} is an old or encrypted workbook. Save it as XLSX or CSV, with no password.")
    if data.startswith(ZIP):
        return _sheets(path, data, is_header, skipped)
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"]
    text = data.decode(encoding or "utf-8", errors="replace")
    if re.match(r'\s*(\[\s*[\[{\]]|\{\s*["}])', text):
        return _records(path, text)
    return [_separated(path, re.split(r"\r\n|\r|\n", text), is_header)]


def text_of(value: Any) -> str:
    return "" if value is None else str(value)


def _separated(path: Path, lines: list[str], is_header: IsHeader) -> Grid:
    """The separator is the one that reveals the header."""
    for start, line in enumerate(lines):
        for delimiter in DELIMITERS:
            if is_header(line.replace('"', "").split(delimiter)):
                return Grid(list(_parsed(path, lines[start:], start + 1, delimiter)), separator=delimiter)
    first = next((line.strip() for line in lines if line.strip()), "")
    raise NoHeaderError(f"it starts with {first[:80]!r}" if first else "it is empty")


def _parsed(path: Path, lines: list[str], first: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    # Strict, or a quote that is never closed would swallow every later row in silence.
    reader = csv.reader(
        (f"{line.rstrip(' ')}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = first
    try:
        for cells in reader:
            yield f"{path}, line {number}", cells
            number = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {number} is not valid CSV ({error}). Check its quotes.") from error


def _sheets(path: Path, data: bytes, is_header: IsHeader, skipped: list[str]) -> list[Grid]:
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which play no part.
            book, formulas = (load_workbook(BytesIO(data), data_only=values) for values in (True, False))
    except Exception as error:  # A damaged workbook raises whatever its zip or XML reader does.
        raise InputError(f"{path} is not an XLSX workbook ({error}). Save it as XLSX or CSV.") from error
    grids = []
    for sheet in book.worksheets:
        lines = [
            (
                f"{path}, sheet {sheet.title!r}, row {number}",
                [_shown(cell, formulas[sheet.title][cell.coordinate].value) for cell in row],
            )
            for number, row in enumerate(sheet.iter_rows(), start=1)
        ]
        start = next((index for index, (_, cells) in enumerate(lines) if is_header(cells)), None)
        if start is not None:
            grids.append(_formatted(sheet, lines, start))
        elif any(cell.strip() for _, cells in lines for cell in cells):
            skipped.append(sheet.title)
    if not grids:
        raise NoHeaderError(f"its sheets are {', '.join(book.sheetnames)}")
    return grids


def _formatted(sheet: Any, lines: list[tuple[str, list[str]]], header: int) -> Grid:
    grid = Grid(lines[header:], sheet.title)
    for (place, _), row in zip(lines, sheet.iter_rows(), strict=True):
        grid.percentages[place] = [index for index, cell in enumerate(row) if _is_percentage(cell)]
    for block in sheet.merged_cells.ranges:
        top, column = block.min_row - 1, block.min_col - 1
        for place, _ in lines[top + 1 : block.max_row] if top > header else []:
            grid.merged.setdefault(place, {})[column] = lines[top][1][column]
    return grid


def _is_percentage(cell: Any) -> bool:
    """In a format, a sign that is quoted or escaped is mere text, and does not multiply by 100."""
    return type(cell.value) in (int, float) and "%" in re.sub(r'"[^"]*"|[\\_*].', "", cell.number_format)


def _shown(cell: Any, formula: Any) -> str:
    """A formula that was never worked out stays as written, to be refused where a number is needed."""
    if cell.value is None:
        return text_of(formula) if cell.data_type == "n" else ""
    if type(cell.value) is int and re.fullmatch("0+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value)


def _records(path: Path, text: str) -> list[Grid]:
    """A list of objects or of rows, an object of columns, one of those under a key, or JSON Lines."""
    decoder, values, rest = json.JSONDecoder(parse_constant=lambda _: None), [], text.strip()
    try:
        while rest:
            value, end = decoder.raw_decode(rest)
            values.append(value)
            rest = rest[end:].lstrip()
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it, or save it as CSV.") from error
    grids = [
        grid
        for name, part in _parts(values[0] if len(values) == 1 else values)
        for grid in _grids(path, name, part)
    ]
    if not grids:
        raise NoHeaderError("it holds no list of rows")
    return grids


def _parts(value: Any) -> Iterator[tuple[str, list[Any]]]:
    """Lists of rows, each with the key that it is under."""
    if isinstance(value, list):
        yield "", value
    elif {"columns", "data"} <= value.keys() and isinstance(value["data"], list):
        yield "", [value["columns"], *value["data"]]
    elif nested := [(k, v) for k, v in value.items() if v and isinstance(v, list) and isinstance(v[0], dict)]:
        yield from nested
    elif all(isinstance(column, list | dict) for column in value.values()):
        columns = [c if isinstance(c, dict) else dict(enumerate(c)) for c in value.values()]
        rows = dict.fromkeys(row for column in columns for row in column)
        yield "", [list(value), *([column.get(row) for column in columns] for row in rows)]
    else:
        yield "", [value]


def _grids(path: Path, name: str, rows: list[Any]) -> Iterator[Grid]:
    def place(number: int) -> str:
        return f"{path}, {name + ' ' if name else ''}row {number}"

    if rows and all(isinstance(row, list) for row in rows):
        yield Grid([(place(number), list(map(text_of, row))) for number, row in enumerate(rows)], name)
        return
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, dict):
            raise InputError(f"{place(number)} is {row!r:.60}. Give an object for each row.")
        if row:
            yield Grid([(place(number), list(row)), (place(number), list(map(text_of, row.values())))], name)
