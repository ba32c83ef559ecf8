"""Read the visible sheets of an XLSX workbook, in a time that depends only on the cells that are filled."""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from decimal import ROUND_HALF_UP, Decimal
from io import BytesIO
from itertools import repeat
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils import range_boundaries

from reconstruct.core.errors import InputError
from simbridge.tables.grids import (
    Grid,
    NoHeaderError,
    RankHeader,
    SkippedSheets,
    find_header,
    format_cell,
    list_headings,
)
from simbridge.tables.limits import MAX_COLUMNS, MAX_TITLE_LINES, check_row_count, check_table_size

SHEET_FOLDER = "xl/worksheets/"
MAX_SHEET_ROWS = 1 << 20  # The format's own limit.
# Formatting a whole row or column stores these. Only those that give their own position can be dropped.
EMPTY_CELL = re.compile(rb'<c r="[A-Z]+[0-9]+"[^<>]*/>')
EMPTY_ROW = re.compile(rb'<row r="[0-9]+"[^<>]*(?:/>|>\s*</row>)')
MERGED_RANGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')
FORMULA = re.compile(rb"<(?:\w+:)?f[ >]")
FORMAT_LITERAL = r'"[^"]*"|\\.'  # In a number format.


def read_workbook(
    path: Path,
    data: bytes,
    rank_header: RankHeader,
    is_data_sheet: Callable[[str], bool],
    skipped: SkippedSheets,
) -> list[Grid]:
    """Read the visible sheets that have the best kind of header in the workbook.

    A sheet with a lesser header is often a summary of the others, so it is read only if `is_data_sheet`
    accepts its name. The sheets that are not read are added to `skipped`.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which play no part.
            sheets = list(_read_visible_sheets(path, data, skipped))
    except InputError:
        raise
    except Exception as error:  # A damaged workbook raises whatever its zip or XML reader does.
        raise InputError(f"{path} is not an XLSX workbook ({error}). Save it as XLSX or CSV.") from error
    tops = {sheet.sheet: [cells for _, cells in sheet.lines[: MAX_TITLE_LINES + 1]] for sheet in sheets}
    starts = {name: find_header(top, rank_header) for name, top in tops.items()}
    ranks = {name: rank_header(tops[name][start]) or 0 for name, start in starts.items() if start is not None}
    if not ranks:
        found = [f"sheet {name!r} has the headings {list_headings(top)}" for name, top in tops.items()]
        found += [f"sheet {name!r} is hidden" for name in skipped.hidden]
        raise NoHeaderError("; ".join(found) or "it is empty")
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
    """The stored dimensions count cells that are only formatted, and are often wrong."""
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
    """A heading that is merged downwards is not a name for the rows that it spans."""
    header = sheet.lines[start][1]
    for place, _ in sheet.lines[start + 1 :]:
        merged = sheet.merged.get(place, {})
        for index in [index for index, text in merged.items() if header[index : index + 1] == [text]]:
            del merged[index]
    return replace(sheet, lines=sheet.lines[start:], above=sheet.lines[start - 1][1] if start else ())
