"""Read the cells of a table's file: separated text, JSON or a workbook, any of which may be gzipped."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from io import BufferedIOBase, BytesIO
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.runtime.text import ENCODINGS, decode_text
from simbridge.tables.grids import (
    Grid,
    NoHeaderError,
    RankHeader,
    SkippedSheets,
    find_header,
    format_cell,
    list_headings,
)
from simbridge.tables.limits import (
    MAX_COLUMNS,
    MAX_ROWS,
    MAX_TABLE_BYTES,
    MAX_TITLE_LINES,
    check_row_count,
    check_table_size,
)

DELIMITERS = (",", ";", "\t", "|")
# Spreadsheets use the system's code page. With 1250 among these, French and Spanish names are misread.
TABLE_ENCODINGS = (*ENCODINGS, "cp1251", "cp932", "gb18030")
GZIP_MAGIC, ZIP_MAGIC, OLD_OFFICE_MAGIC = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
NOT_SPACE = re.compile(r"\S")
PADDING = " " + "".join(DELIMITERS)  # All that an empty row holds.


def read_grids(
    path: Path, rank_header: RankHeader, is_data_sheet: Callable[[str], bool], skipped: SkippedSheets
) -> list[Grid]:
    """Read a grid for each sheet that has a header, or for each record in JSON.

    The content decides the format. `is_data_sheet` and `skipped` are those of `read_workbook`.
    """
    data = _read_unpacked(path)
    if data.startswith(OLD_OFFICE_MAGIC):
        raise InputError(f"{path} is an old or encrypted workbook. Save it as XLSX or CSV, with no password.")
    if data.startswith(ZIP_MAGIC):
        from simbridge.tables.workbooks import read_workbook  # openpyxl is slow to import.

        return read_workbook(path, data, rank_header, is_data_sheet, skipped)
    text = decode_text(data, TABLE_ENCODINGS)
    if re.match(r'\s*(\[\s*[\[{\]]|\{\s*["}])', text):
        return _read_json(path, text)
    return [_read_delimited(path, text, rank_header)]


def _read_unpacked(path: Path) -> bytes:
    try:
        check_table_size(path, path.stat().st_size)
        with path.open("rb") as file:
            data = _read_up_to_limit(file)
        if data.startswith(GZIP_MAGIC):
            data = _read_up_to_limit(gzip.GzipFile(fileobj=BytesIO(data)))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a CSV, XLSX or JSON file.") from error
    check_table_size(path, len(data))
    return data


def _read_up_to_limit(file: BufferedIOBase) -> bytes:
    """Stops just past the limit, since the size of what is piped or packed is not known beforehand."""
    data = BytesIO()
    while data.tell() <= MAX_TABLE_BYTES and (chunk := file.read(1 << 20)):
        data.write(chunk)
    return data.getvalue()


def _read_delimited(path: Path, text: str, rank_header: RankHeader) -> Grid:
    """The separator is the one that reveals the header."""
    # A spreadsheet may pad a table with empty rows down to its last, which is row 1,048,576.
    check_row_count(path, text.count("\n") - MAX_ROWS)
    lines = text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip(PADDING)]
    check_row_count(path, len(filled) - 1)
    if not filled:
        raise NoHeaderError("it is empty")
    tried = [(index, delimiter) for index in filled[: MAX_TITLE_LINES + 1] for delimiter in DELIMITERS]
    candidates = [_split_loosely(lines[index], delimiter) for index, delimiter in tried]
    found = find_header(candidates, rank_header)
    if found is None:
        raise NoHeaderError(f"its headings are {list_headings(candidates)}")
    start, delimiter = tried[found]
    above = _split_loosely(lines[start - 1], delimiter) if start else []
    parsed = _parse_csv(path, lines[start : filled[-1] + 1], start + 1, delimiter)
    return Grid(list(parsed), separator=delimiter, above=above)


def _split_loosely(line: str, delimiter: str) -> list[str]:
    return line.replace('"', "").split(delimiter, MAX_COLUMNS)[:MAX_COLUMNS]


def _parse_csv(path: Path, lines: list[str], first: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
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


def _read_json(path: Path, text: str) -> list[Grid]:
    """A list of objects or of rows, an object of columns, one of those under a key, or JSON Lines."""
    decoder, values, end = json.JSONDecoder(parse_constant=lambda _: None), [], 0
    if re.match(r"\s*\{.*\}\s*\n\{", text):
        check_row_count(path, text.count("\n{") + 1)
    try:
        while following := NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, following.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend it, or save it as CSV.") from error
    grids = [
        grid
        for name, part in _find_row_lists(values[0] if len(values) == 1 else values)
        for grid in _make_grids(path, name, part)
    ]
    if not grids:
        raise NoHeaderError("it holds no list of rows")
    return grids


def _find_row_lists(value: Any) -> Iterator[tuple[str, list[Any]]]:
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


def _make_grids(path: Path, name: str, rows: list[Any]) -> Iterator[Grid]:
    def place(number: int) -> str:
        return f"{path}, {name + ' ' if name else ''}row {number}"

    check_row_count(path, len(rows))
    if rows and all(isinstance(row, list) for row in rows):
        yield Grid([(place(number), list(map(format_cell, row))) for number, row in enumerate(rows)], name)
        return
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, dict):
            raise InputError(f"{place(number)} is {row!r:.60}. Give an object for each row.")
        if row:
            yield Grid(
                [(place(number), list(row)), (place(number), list(map(format_cell, row.values())))], name
            )
