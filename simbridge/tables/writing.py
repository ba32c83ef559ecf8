"""Write CSV and XLSX tables, escaping any text that a spreadsheet would run as a formula."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reconstruct.runtime.atomic_output import replace_file

Records = Sequence[Mapping[str, Any]]

MAX_COLUMN_CHARACTERS = 48


def write_csv(path: Path, rows: Records) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_escape_formula(cell) for cell in line] for line in _to_lines(rows))
    replace_file(path, text.getvalue().encode())


def write_xlsx(path: Path, rows: Records, title: str) -> None:
    """Write a workbook. Unlike CSV, it keeps a name such as 007 from being read as a number."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Font

    book = Workbook()
    sheet = book.worksheets[0]
    sheet.title, sheet.freeze_panes = title, "A2"
    for row, line in enumerate(_to_lines(rows), start=1):
        for column, value in enumerate(line, start=1):
            if value is None or value == "":
                continue
            is_text = isinstance(value, str)
            cell = sheet.cell(row, column, ILLEGAL_CHARACTERS_RE.sub(" ", value) if is_text else value)
            if is_text:
                cell.data_type, cell.number_format = "s", "@"
            cell.font = Font(bold=row == 1)
            shape = sheet.column_dimensions[cell.column_letter]
            shape.width = min(MAX_COLUMN_CHARACTERS, max(shape.width, len(str(value)) + 2))
    book.save(path)


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `write_csv` puts before text that starts like a formula."""
    return re.sub(r"^'(?='*[=+@-])", "", cell)


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and re.match(r"'*[=+@-]", cell) else cell


def _to_lines(rows: Records) -> list[list[Any]]:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return [columns, *([row.get(column) for column in columns] for row in rows)]
