"""The folder that `correlate` writes. It never shows the report of other tables as the current one."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from reconstruct.runtime.atomic_output import AtomicOutput, disown_files, open_atomic_output
from reconstruct.runtime.progress import report_if_slow
from reconstruct.runtime.receipts import list_output_files, read_receipt
from simbridge.correlation.findings import Correlation
from simbridge.correlation.report import write_report
from simbridge.correlation.study import correlate_sides
from simbridge.tables.rows import Table

logger = logging.getLogger(__name__)

OUTPUT_KIND = "correlation"
OUTDATED_FOLDER, NOTICE_NAME = "outdated", "NO_REPORT.txt"


def correlate_into(tables: Sequence[tuple[Table, str | None]], out: Path) -> Correlation:
    """Correlate the tables, each with its side or None, and write the report to `out`.

    Raises:
        InputError: The tables or the folder are refused. An earlier report is then moved to `outdated/`.
    """
    with open_atomic_output(out, OUTPUT_KIND) as claim:
        try:
            correlation = correlate_sides(tables)
        except Exception as error:
            _move_report_aside(claim, str(error))
            raise
        with report_if_slow("Writing the report"):
            (claim.draft / "correlation.json").write_text(json.dumps(correlation.to_dict(), indent=2) + "\n")
            write_report(correlation, claim.draft)
        if (earlier := claim.read_previous_receipt()) is not None:
            disown_files(claim.out, OUTPUT_KIND, set(earlier.list_changed_files(claim.out)))
        claim.commit()
    return correlation


def withdraw_report(out: Path, reason: str) -> None:
    """Move the report in `out`, if there is one, to `outdated/`, and leave a notice that gives the reason."""
    if read_receipt(out, OUTPUT_KIND) is not None:
        with open_atomic_output(out, OUTPUT_KIND) as claim:
            _move_report_aside(claim, reason)


def _move_report_aside(claim: AtomicOutput, reason: str) -> None:
    """The next report deletes the outdated files, except those that the user has written in."""
    earlier = claim.read_previous_receipt()
    if earlier is None:
        return
    edited = set(earlier.list_changed_files(claim.out))
    moved = {
        name: f"{OUTDATED_FOLDER}/{Path(name).name}"
        for name in (earlier.files & list_output_files(claim.out)) - {NOTICE_NAME}
    }
    (claim.draft / OUTDATED_FOLDER).mkdir()
    for name, destination in moved.items():
        shutil.copy2(claim.out / name, claim.draft / destination)
    notice = (
        f"There is no report of the latest tables. {reason}\nThe earlier report is in {OUTDATED_FOLDER}/.\n"
    )
    (claim.draft / NOTICE_NAME).write_text(notice, encoding="utf-8", errors="replace")
    disown_files(claim.out, OUTPUT_KIND, edited & {NOTICE_NAME})
    claim.commit()
    disown_files(claim.out, OUTPUT_KIND, {moved[name] for name in edited & moved.keys()})
    logger.warning("The earlier report no longer holds, and is now in %s.", claim.out / OUTDATED_FOLDER)
