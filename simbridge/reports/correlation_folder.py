"""The folder that `correlate` writes."""

import json
from pathlib import Path

from reconstruct.staging import staged_folder
from simbridge.correlation.findings import Correlation
from simbridge.reports.correlation_report import write_report


def write_folder(correlation: Correlation, out: Path) -> None:
    with staged_folder(out, "correlation") as folder:
        (folder / "correlation.json").write_text(json.dumps(correlation.to_dict(), indent=2) + "\n")
        write_report(correlation, folder)
