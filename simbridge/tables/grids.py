"""A table's cells as text, and the search for its header among them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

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
