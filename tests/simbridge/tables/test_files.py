"""Workbooks as people leave them, and the limits on tables."""

import gzip
import tracemalloc

import openpyxl
import pytest
from openpyxl.styles import Font

from simbridge import InputError, correlate
from simbridge.tables.grids import MAX_COLUMNS, MAX_ROWS, MAX_TABLE_BYTES
from simbridge.tables.result_columns import RESULTS_LAYOUT
from simbridge.tables.rows import read_rows


def make_workbook(*lines):
    book = openpyxl.Workbook()
    for line in (["policy", "task", "success_rate"], *lines):
        book.active.append(line)
    return book


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_skipped_and_named(tmp_path, state):
    book, warnings = make_workbook(["a", "lift", 1]), []
    pilot = book.copy_worksheet(book.active)
    pilot.title, pilot.sheet_state = "old pilot", state
    book.save(tmp_path / "real.xlsx")
    assert len(read_rows(tmp_path / "real.xlsx", RESULTS_LAYOUT, warn=warnings.append)) == 1
    assert "hidden: 'old pilot'" in warnings[0]


def test_names_are_read_as_shown_and_results_as_stored(tmp_path):
    shown = {"1.10": (1.1, "0.00"), "v2": (2, '"v"0'), "1e-4": (1e-4, "0.00E+00"), "5000": (5000, "#,##0")}
    book = make_workbook(*([value, "lift", 0.25] for value, _ in shown.values()))
    for row, (_, number_format) in zip(book.active.iter_rows(min_row=2), shown.values(), strict=True):
        row[0].number_format, row[2].number_format = number_format, "0.0"
    book.save(tmp_path / "real.xlsx")
    sim = [{"policy": name, "task": "lift", "success_rate": 0.5} for name in (*shown, "1.1")]
    pairs = correlate(sim=sim, real=tmp_path / "real.xlsx").pairs
    assert {pair.policy: pair.real for pair in pairs} == dict.fromkeys(shown, 0.25)


def test_far_cells_and_vast_merged_ranges_cost_no_memory(tmp_path):
    book = make_workbook(["a", "lift", 0.5])
    book.active["XFD50"].font = book.active["H100000"].font = Font(bold=True)
    book.active["Z200"] = "a note"
    book.active.merged_cells.add("D60:H90000")
    book.save(tmp_path / "real.xlsx")
    tracemalloc.start()
    try:
        (row,) = read_rows(tmp_path / "real.xlsx", RESULTS_LAYOUT)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row["success_rate"] == "0.5" and peak_bytes < 20e6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda: b"policy,task,success\n" + b"a,b,1\n" * (MAX_ROWS + 1), "over 1,000,000 rows"),
        (lambda: b'{"policy": "a"}\n' * (MAX_ROWS + 1), "over 1,000,000 rows"),
        (lambda: b"policy,task" + b",x" * MAX_COLUMNS + b"\na,b", "over 2,000 columns"),
        (lambda: gzip.compress(bytes(1 << 20)) * (1 + (MAX_TABLE_BYTES >> 20)), "over 256 MiB"),
    ],
)
def test_a_table_past_a_limit_is_refused(tmp_path, make_content, message):
    (tmp_path / "real.csv").write_bytes(make_content())
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / "real.csv", RESULTS_LAYOUT)
