"""The largest tables that are read. Each limit is checked before the slow work that it guards."""

from reconstruct.core.errors import InputError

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
