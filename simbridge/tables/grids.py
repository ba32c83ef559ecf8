"""Read a table file's raw cells into grids, from delimited text, JSON or XLSX, gzipped or not."""

import csv
import gzip
import json
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_HALF_UP, Decimal
from io import BufferedIOBase, BytesIO
from itertools import repeat
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from reconstruct.core.errors import InputError
from reconstruct.runtime.text import ENCODINGS, decode_text

# Returns 0 for the preferred header, a higher rank for a fallback header, and None for any other line.
RankHeader = Callable[[Sequence[str]], int | None]

MAX_SHOWN_CHARACTERS = 300

MAX_ROWS = 1_000_000
MAX_COLUMNS = 2_000
MAX_TABLE_BYTES = 256 << 20  # The limit on a table's size after unpacking.
MAX_TITLE_LINES = 200  # The most non-empty lines above the header.

SHEET_FOLDER = "xl/worksheets/"
MAX_SHEET_ROWS = 1 << 20  # The format's own limit.
# Formatting a whole row or column stores empty cells. Those that state their position can be dropped.
EMPTY_CELL = re.compile(rb'<c r="[A-Z]+[0-9]+"[^<>]*/>')
EMPTY_ROW = re.compile(rb'<row r="[0-9]+"[^<>]*(?:/>|>\s*</row>)')
MERGED_RANGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')
FORMULA = re.compile(rb"<(?:\w+:)?f[ >]")
FORMAT_LITERAL = r'"[^"]*"|\\.'  # Matches quoted or escaped text in a cell's number format.

DELIMITERS = (",", ";", "\t", "|")
# Spreadsheets use the system's code page. With 1250 among these, French and Spanish names are misread.
TABLE_ENCODINGS = (*ENCODINGS, "cp1251", "cp932", "gb18030")
GZIP_MAGIC, ZIP_MAGIC, OLD_OFFICE_MAGIC = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
NOT_SPACE = re.compile(r"\S")
PADDING = " " + "".join(DELIMITERS)  # All that an empty row holds.


@dataclass(frozen=True)
class Grid:
    """Lines of cells, each with its location, such as "real.csv, line 3". The first line is the header."""

    lines: list[tuple[str, list[str]]]
    sheet: str = ""
    separator: str = ""
    above: Sequence[str] = ()  # The line above the header, which may hold headings for groups of columns.
    # These describe a workbook's cells, by location and column index: which are formatted as percentages,
    # the text of those merged with a cell above, and the text of numbers that display differently.
    percentages: dict[str, list[int]] = field(default_factory=dict)
    merged: dict[str, dict[int, str]] = field(default_factory=dict)
    displayed: dict[str, dict[int, str]] = field(default_factory=dict)


@dataclass
class SkippedSheets:
    """The names of a workbook's sheets that are not empty but were not read."""

    hidden: list[str] = field(default_factory=list)
    without_header: list[str] = field(default_factory=list)


class NoHeaderError(LookupError):
    """A table has no recognizable header. The message says what was found instead."""


def find_header(candidates: Sequence[Sequence[str]], rank_header: RankHeader) -> int | None:
    """Return the index of the row that `rank_header` ranks best as a header, or None if none qualifies."""
    best: tuple[int, int] | None = None
    for index, cells in enumerate(candidates):
        rank = rank_header(cells)
        if rank == 0:
            return index
        if rank is not None and (best is None or rank < best[0]):
            best = rank, index
    return None if best is None else best[1]


def list_headings(candidates: Iterable[Sequence[str]]) -> str:
    """Return the likely header, for error messages: the first line with over half the maximum cell count."""
    filled = [[cell.strip() for cell in cells if cell.strip()] for cells in candidates]
    width = max(map(len, filled), default=0)
    first = next((cells for cells in filled if 2 * len(cells) > width), [])
    text = "".join(letter if letter.isprintable() else "?" for letter in ", ".join(first))
    return text if len(text) <= MAX_SHOWN_CHARACTERS else f"{text[:MAX_SHOWN_CHARACTERS]}..."


def format_cell(value: Any) -> str:
    return "" if value is None else str(value)


def check_row_count(label: object, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{label} has over {MAX_ROWS:,} rows, which is the limit. Split it into several.")


def check_column_count(label: object, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{label} has over {MAX_COLUMNS:,} columns, which is the limit. Keep those needed.")


def check_table_size(label: object, size_bytes: int) -> None:
    if size_bytes > MAX_TABLE_BYTES:
        raise InputError(
            f"{label} holds over {MAX_TABLE_BYTES >> 20} MiB, which is the limit for a table. "
            "Split it into several."
        )


def read_grids(
    path: Path, rank_header: RankHeader, is_data_sheet: Callable[[str], bool], skipped: SkippedSheets
) -> list[Grid]:
    """Read a grid for each sheet with a header, or for each JSON record. The content decides the format."""
    data = _read_unpacked(path)
    if data.startswith(OLD_OFFICE_MAGIC):
        raise InputError(f"{path} is an old or encrypted workbook. Save it as XLSX or CSV, with no password.")
    if data.startswith(ZIP_MAGIC):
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
    """Read until just past the size limit, since piped or compressed data has no known size."""
    data = BytesIO()
    while data.tell() <= MAX_TABLE_BYTES and (chunk := file.read(1 << 20)):
        data.write(chunk)
    return data.getvalue()


def _read_delimited(path: Path, text: str, rank_header: RankHeader) -> Grid:
    """Read CSV or similar text, with the delimiter that yields the best header."""
    # A spreadsheet may pad a table with empty rows down to its last, which is row 1,048,576.
    check_row_count(path, text.count("\n") - MAX_ROWS)
    lines = text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip(PADDING)]
    check_row_count(path, len(filled) - 1)
    if not filled:
        raise NoHeaderError("it is empty")
    attempts = [(index, delimiter) for index in filled[: MAX_TITLE_LINES + 1] for delimiter in DELIMITERS]
    candidates = [_split_loosely(lines[index], delimiter) for index, delimiter in attempts]
    header = find_header(candidates, rank_header)
    if header is None:
        raise NoHeaderError(f"its headings are {list_headings(candidates)}")
    start, delimiter = attempts[header]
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
    """Read JSON Lines, a list of objects or rows, an object of columns, or a list of objects under a key."""
    decoder, values, end = json.JSONDecoder(parse_constant=lambda _: None), [], 0
    if re.match(r"\s*\{.*\}\s*\n\{", text):
        check_row_count(path, text.count("\n{") + 1)
    try:
        while following := NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, following.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Fix it, or save it as CSV.") from error
    grids = [
        grid
        for name, part in _find_row_lists(values[0] if len(values) == 1 else values)
        for grid in _make_grids(path, name, part)
    ]
    if not grids:
        raise NoHeaderError("it holds no list of rows")
    return grids


def _find_row_lists(value: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yield each list of rows in a JSON value, with the key that it is under."""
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
            cells = list(map(format_cell, row.values()))
            yield Grid([(place(number), list(row)), (place(number), cells)], name)


def read_workbook(
    path: Path,
    data: bytes,
    rank_header: RankHeader,
    is_data_sheet: Callable[[str], bool],
    skipped: SkippedSheets,
) -> list[Grid]:
    """Read the workbook's visible sheets whose header `rank_header` ranks best.

    A sheet with a worse-ranked header is often a summary of the others, so it is read only if `is_data_sheet`
    accepts its name. The sheets that are not read are added to `skipped`.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # The warnings concern styles, which are not read.
            sheets = list(_read_visible_sheets(path, data, skipped))
    except InputError:
        raise
    except Exception as error:  # A damaged workbook raises whatever its zip or XML reader does.
        raise InputError(f"{path} is not an XLSX workbook ({error}). Save it as XLSX or CSV.") from error
    tops = {sheet.sheet: [cells for _, cells in sheet.lines[: MAX_TITLE_LINES + 1]] for sheet in sheets}
    starts = {name: find_header(top, rank_header) for name, top in tops.items()}
    ranks = {name: rank_header(tops[name][start]) or 0 for name, start in starts.items() if start is not None}
    if not ranks:
        descriptions = [f"sheet {name!r} has the headings {list_headings(top)}" for name, top in tops.items()]
        descriptions += [f"sheet {name!r} is hidden" for name in skipped.hidden]
        raise NoHeaderError("; ".join(descriptions) or "it is empty")
    grids = []
    for sheet in sheets:
        start = starts[sheet.sheet]
        if start is not None and (ranks[sheet.sheet] == min(ranks.values()) or is_data_sheet(sheet.sheet)):
            grids.append(_cut_at_header(sheet, start))
        else:
            skipped.without_header.append(sheet.sheet)
    return grids


def _read_visible_sheets(path: Path, data: bytes, skipped: SkippedSheets) -> Iterator[Grid]:
    """Yield all lines of each sheet that is visible and not empty."""
    from openpyxl import load_workbook  # It is slow to import.

    parts = _unpack_without_empty_cells(path, data)
    compact = BytesIO()
    with ZipFile(compact, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    book = load_workbook(compact, read_only=True, data_only=True)
    formulas = load_workbook(compact, read_only=True)
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            skipped.hidden.append(sheet.title)
            continue
        xml = parts[sheet._worksheet_path]  # openpyxl's streaming reader does not give the merged ranges.
        grid = _read_sheet(path, sheet, formulas[sheet.title] if FORMULA.search(xml) else None, xml)
        if grid.lines:
            yield grid


def _unpack_without_empty_cells(path: Path, data: bytes) -> dict[str, bytes]:
    with ZipFile(BytesIO(data)) as archive:
        check_table_size(path, sum(part.file_size for part in archive.infolist()))
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheets = [name for name in parts if name.startswith(SHEET_FOLDER)]
    for name in sheets:
        parts[name] = EMPTY_ROW.sub(b"", EMPTY_CELL.sub(b"", parts[name]))
    check_row_count(path, sum(parts[name].count(b"</row>") - 1 for name in sheets))
    return parts


def _read_sheet(path: Path, sheet: Any, formula_sheet: Any, xml: bytes) -> Grid:
    from openpyxl.utils import range_boundaries

    grid, by_number = Grid([], sheet.title), {}
    formula_rows = repeat(()) if formula_sheet is None else _iterate_rows(formula_sheet)
    for number, (row, formulas) in enumerate(zip(_iterate_rows(sheet), formula_rows, strict=False), start=1):
        if number > MAX_SHEET_ROWS:
            raise ValueError(f"it has a row beyond {MAX_SHEET_ROWS:,}")
        if not row:
            continue
        row = row[: MAX_COLUMNS + 1]
        cells = [format_cell(cell.value) for cell in row]
        for index, (cell, formula) in enumerate(zip(row, formulas, strict=False)):
            # A formula that was never worked out stays as written, to be refused where a number is needed.
            if cell.value is None and cell.data_type == "n":
                cells[index] = format_cell(formula.value)
        if not any(map(str.strip, cells)):
            continue
        place = f"{path}, sheet {sheet.title!r}, row {number}"
        grid.lines.append((place, cells))
        by_number[number] = place, cells
        for index, cell in enumerate(row):
            if type(cell.value) in (int, float) and cell.number_format != "General":
                _record_format(grid, place, index, cell.value, cell.number_format)
    for reference in MERGED_RANGE.findall(xml):
        left, top, _, bottom = range_boundaries(reference.decode())
        place, cells = by_number.get(top, ("", []))
        if left <= len(cells):
            text = grid.displayed.get(place, {}).get(left - 1, cells[left - 1])
            for number in range(top + 1, min(bottom, next(reversed(by_number))) + 1):
                if number in by_number:
                    grid.merged.setdefault(by_number[number][0], {})[left - 1] = text
    return grid


def _iterate_rows(sheet: Any) -> Iterator[Any]:
    """Iterate over the rows, ignoring the stored dimensions, which count cells that are only formatted."""
    sheet.reset_dimensions()
    return iter(sheet.iter_rows())


def _record_format(grid: Grid, place: str, index: int, value: float, number_format: str) -> None:
    # A % sign that is quoted or escaped is mere text, and does not multiply by 100.
    if "%" in re.sub(rf"{FORMAT_LITERAL}|[_*].", "", number_format):
        grid.percentages.setdefault(place, []).append(index)
    text = format_number(value, number_format)
    if text != str(value):
        grid.displayed.setdefault(place, {})[index] = text


def format_number(value: float, number_format: str) -> str:
    """Write a number as its format shows it, such as 007, 1.10, v2 or 1.00E-04.

    Thousands separators are left out, since they depend on the reader's locale. A format of any other
    kind gives the plain number.
    """
    match = re.fullmatch(
        rf"(?P<before>({FORMAT_LITERAL})*)(?P<whole>[#,0]*[#0])(\.(?P<decimals>0*#*))?(?P<exponent>E\+0+)?"
        rf"(?P<percent>%?)(?P<after>({FORMAT_LITERAL})*)",
        re.sub(r"_.", "", number_format.partition(";")[0]),
    )
    if match is None or not abs(value) < 1e15:
        return str(value)
    number = abs(Decimal(str(value))) * (100 if match["percent"] else 1)
    decimals = (match["decimals"] or "")[:10]
    if match["exponent"]:
        digits = f"{float(number):.{len(decimals)}E}"
    else:
        rounded = number.quantize(Decimal(1).scaleb(-len(decimals)), ROUND_HALF_UP)
        whole, _, fraction = f"{rounded:f}".partition(".")
        fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
        digits = whole.zfill(match["whole"].count("0")) + (f".{fraction}" if fraction else "")
    before, after = (re.sub(r'["\\]', "", match[part]) for part in ("before", "after"))
    return f"{'-' if value < 0 else ''}{before}{digits}{match['percent']}{after}".strip()


def _cut_at_header(sheet: Grid, start: int) -> Grid:
    """Drop the lines above the header, and keep vertically merged headings out of the data rows."""
    header = sheet.lines[start][1]
    for place, _ in sheet.lines[start + 1 :]:
        merged = sheet.merged.get(place, {})
        for index in [index for index, text in merged.items() if header[index : index + 1] == [text]]:
            del merged[index]
    return replace(sheet, lines=sheet.lines[start:], above=sheet.lines[start - 1][1] if start else ())
