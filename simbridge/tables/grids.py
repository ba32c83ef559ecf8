"""A table's cells as text, and the search for its header among them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from reconstruct.core.errors import InputError

# Gives 0 for the usual header, more for one that is used only for lack of a better, and None for no header.
RankHeader = Callable[[Sequence[str]], int | None]

MAX_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Grid:
    """Lines of cells, each with its place, such as "real.csv, line 3". The first is the header."""

    lines: list[tuple[str, list[str]]]
    sheet: str = ""
    separator: str = ""
    above: Sequence[str] = ()  # The line above the header, which may hold headings for groups of columns.
    # Of a workbook, by place: the columns whose number shows as a percentage, the text of those that are
    # merged with a cell above, and the text of those whose format shows the number in another way.
    percentages: dict[str, list[int]] = field(default_factory=dict)
    merged: dict[str, dict[int, str]] = field(default_factory=dict)
    displayed: dict[str, dict[int, str]] = field(default_factory=dict)


@dataclass
class SkippedSheets:
    """The names of a workbook's sheets that hold something and were not read."""

    hidden: list[str] = field(default_factory=list)
    without_header: list[str] = field(default_factory=list)


class NoHeaderError(LookupError):
    """The message says what was found instead."""


def find_header(candidates: Sequence[Sequence[str]], rank_header: RankHeader) -> int | None:
    """The index of the first of the best headers, or None if there is none."""
    best: tuple[int, int] | None = None
    for index, cells in enumerate(candidates):
        rank = rank_header(cells)
        if rank == 0:
            return index
        if rank is not None and (best is None or rank < best[0]):
            best = rank, index
    return None if best is None else best[1]


def list_headings(candidates: Iterable[Sequence[str]]) -> str:
    """For a refusal: the cells of the line that looks most like a header, which is the first full one."""
    filled = [[cell.strip() for cell in cells if cell.strip()] for cells in candidates]
    width = max(map(len, filled), default=0)
    first = next((cells for cells in filled if 2 * len(cells) > width), [])
    text = "".join(letter if letter.isprintable() else "?" for letter in ", ".join(first))
    return text if len(text) <= MAX_SHOWN_CHARACTERS else f"{text[:MAX_SHOWN_CHARACTERS]}..."


def format_cell(value: Any) -> str:
    return "" if value is None else str(value)


MAX_ROWS = 1_000_000
MAX_COLUMNS = 2_000
MAX_TABLE_BYTES = 256 << 20  # After unpacking.
MAX_TITLE_LINES = 200  # Lines that are not empty, above the header.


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
