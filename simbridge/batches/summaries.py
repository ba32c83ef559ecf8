"""What is left to read after a batch or a study: a table, a page and a JSON file."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from os.path import lexists
from pathlib import Path
from typing import Any

from reconstruct.runtime.atomic_output import replace_file
from simbridge.batches.outcomes import StepOutcome, choose_exit_status
from simbridge.pages.html import render_template

PAGE_FILE, SUMMARY_FILE = "index.html", "summary.json"
FORMAT_VERSION = 1
SIGNATURE_PATTERN = re.compile(
    rb'\{\s*"simbridge": "summary"|<meta name="generator" content="simbridge summary">'
)
SIGNATURE_SEARCH_BYTES = 1000  # Bytes.


def write_summaries(
    out: Path,
    command: str,
    parts: Mapping[str, Sequence[StepOutcome]],
    facts: Mapping[str, Any] | None = None,
    **shown: Any,
) -> tuple[Path, Path]:
    """Gives the page and the JSON file. `parts` are the scenes, and any other work.

    `facts` are added to the JSON file, and what is `shown` is given to the page.
    """
    everything = [outcome for outcomes in parts.values() for outcome in outcomes]
    summary = {
        "simbridge": "summary",
        "format_version": FORMAT_VERSION,
        "simbridge_version": version("simbridge"),
        "exit_status": choose_exit_status(everything),
        **{name: [asdict(outcome) for outcome in outcomes] for name, outcomes in parts.items()},
        **(facts or {}),
    }
    bad = [outcome for outcome in everything if outcome.is_bad]
    page = render_template(
        "batch.html",
        command=command,
        tally=format_status_counts(parts["scenes"]),
        bad=bad,
        **{**shown, "parts": parts},
    )
    paths = _choose_summary_path(out, PAGE_FILE), _choose_summary_path(out, SUMMARY_FILE)
    for path, text in zip(paths, (page, json.dumps(summary, indent=1) + "\n"), strict=True):
        replace_file(path, text.encode(errors="replace"))
    return paths


def is_summary_file(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(SIGNATURE_PATTERN.search(file.read(SIGNATURE_SEARCH_BYTES)))
    return False


def format_outcome_table(outcomes: Sequence[StepOutcome]) -> str:
    width = max(len("scan"), *(len(outcome.name) for outcome in outcomes))
    lines = [f"{'scan':<{width}}  {'status':<11}  {'time':>7}  objects  {'PSNR':>7}  grade"]
    for each in outcomes:
        seconds = f"{each.seconds:.0f} s" if each.seconds else ""
        objects, psnr = (
            "" if each.objects is None else each.objects,
            f"{each.psnr_db:.1f} dB" if each.psnr_db else "",
        )
        line = f"{each.name:<{width}}  {each.status:<11}  {seconds:>7}  {objects:>7}  {psnr:>7}"
        lines.append(f"{line}  {each.grade or ''}".rstrip())
    return "\n".join([*lines, format_status_counts(outcomes)])


def list_failure_reasons(outcomes: Sequence[StepOutcome]) -> list[str]:
    return [f"{each.name} ({each.status}): {each.reason}" for each in outcomes if each.is_bad]


def format_status_counts(outcomes: Sequence[StepOutcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common()) + "." * bool(counts)


def _choose_summary_path(out: Path, name: str) -> Path:
    while lexists(out / name) and not is_summary_file(out / name):
        name = f"simbridge-{name}"
    return out / name
