"""Summarize a batch or a study as a text table, an HTML page and a JSON file."""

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
SIGNATURE = re.compile(rb'\{\s*"simbridge": "summary"|<meta name="generator" content="simbridge summary">')
SIGNATURE_SEARCH_BYTES = 1000


def write_summaries(
    out: Path,
    command: str,
    parts: Mapping[str, Sequence[StepOutcome]],
    extra_json: Mapping[str, Any] | None = None,
    **page_values: Any,
) -> tuple[Path, Path]:
    """Write the HTML page and the JSON file, and return their paths.

    `parts` has the builds' outcomes under "scenes", and each other step's outcomes under its own key.
    """
    all_outcomes = [outcome for outcomes in parts.values() for outcome in outcomes]
    summary = {
        "simbridge": "summary",
        "format_version": FORMAT_VERSION,
        "simbridge_version": version("simbridge"),
        "exit_status": choose_exit_status(all_outcomes),
        **{name: [asdict(outcome) for outcome in outcomes] for name, outcomes in parts.items()},
        **(extra_json or {}),
    }
    bad = [outcome for outcome in all_outcomes if outcome.is_bad]
    tally = format_status_counts(parts["scenes"])
    page = render_template("batch.html", command=command, tally=tally, bad=bad, parts=parts, **page_values)
    paths = _choose_summary_path(out, PAGE_FILE), _choose_summary_path(out, SUMMARY_FILE)
    for path, text in zip(paths, (page, json.dumps(summary, indent=1) + "\n"), strict=True):
        replace_file(path, text.encode(errors="replace"))
    return paths


def is_summary_file(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(SIGNATURE.search(file.read(SIGNATURE_SEARCH_BYTES)))
    return False


def format_outcome_table(outcomes: Sequence[StepOutcome]) -> str:
    width = max(len("scan"), *(len(outcome.name) for outcome in outcomes))
    lines = [f"{'scan':<{width}}  {'status':<11}  {'time':>7}  objects  {'PSNR':>7}  perceptual  grade"]
    for outcome in outcomes:
        seconds = f"{outcome.seconds:.0f} s" if outcome.seconds else ""
        objects = "" if outcome.objects is None else outcome.objects
        psnr = f"{outcome.psnr_db:.1f} dB" if outcome.psnr_db else ""
        line = f"{outcome.name:<{width}}  {outcome.status:<11}  {seconds:>7}  {objects:>7}  {psnr:>7}"
        distance = "" if outcome.perceptual_distance is None else f"{outcome.perceptual_distance:.3f}"
        lines.append(f"{line}  {distance:>10}  {outcome.grade or ''}".rstrip())
    return "\n".join([*lines, format_status_counts(outcomes)])


def list_failure_reasons(outcomes: Sequence[StepOutcome]) -> list[str]:
    return [f"{outcome.name} ({outcome.status}): {outcome.reason}" for outcome in outcomes if outcome.is_bad]


def format_status_counts(outcomes: Sequence[StepOutcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{count} {status}" for status, count in counts.most_common()) + ("." if counts else "")


def _choose_summary_path(out: Path, name: str) -> Path:
    """Return a path for a summary that does not overwrite a file of the user's."""
    while lexists(out / name) and not is_summary_file(out / name):
        name = f"simbridge-{name}"
    return out / name
