"""Count the objects found in generated scans of YCB meshes in clutter, and measure their surface errors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.geometry_stages import reconstruct_bodies, start_worker
from benchmarks.mesh_matching import match_meshes
from benchmarks.records import read_record, update_record
from benchmarks.timing import Rows
from benchmarks.ycb.captures import CAPTURES, generate_scans, read_truth
from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import console

SEEDS = range(1, 21)  # Seeds 0 and 100 to 103 were used in development.

Score = dict[str, Any]


def generated_clutter(data: Path, out: Path) -> Rows:
    """Score three captures of each tabletop, seed by seed.

    Each score is kept in `out`, so a second run goes on where the first stopped. The part's record always
    holds the table of the tabletops that are finished.
    """
    meshes, folder = data / "trials" / "grasps" / "meshes", out / "generated" / "ycb"
    tabletops: list[dict[str, Score]] = []
    with start_worker() as worker:
        for seed in SEEDS:
            tabletops.append(worker.submit(score_tabletop, meshes, folder, seed).result())
            columns, *rows = tabulate_scores(tabletops)
            update_record(out / "generated_clutter.json", tabletops=tabletops, columns=columns, rows=rows)
            so_far = "; ".join(f"{row[0]} {row[2]}" for row in rows)
            console.print(f"Tabletops scored: {len(tabletops)} of {len(SEEDS)}. Found so far: {so_far}.")
    yield from tabulate_scores(tabletops)


def score_tabletop(meshes: Path, folder: Path, seed: int) -> dict[str, Score]:
    """Generate one tabletop's scans in `folder`, and return the score of each capture."""
    scores = {}
    for capture, scan in generate_scans(meshes, folder, seed).items():
        path = scan.with_suffix(".score.json")
        if not path.exists():
            update_record(path, seed=seed, **score_scan(scan))
        scores[capture] = read_record(path)
    return scores


def score_scan(scan: Path) -> Score:
    """Reconstruct a generated scan and match its bodies to the truth. A refusal misses every object."""
    truth = read_truth(scan)
    refusal = None
    try:
        bodies, segmenter = reconstruct_bodies(scan)
    except InputError as error:
        bodies, segmenter = [], "none"
        refusal = str(error)
    names, score = list(truth), match_meshes(list(truth.values()), bodies)
    return {
        "surface_errors_m": {names[match.true_index]: match.surface_error_m for match in score.matches},
        "missed": [names[index] for index in score.missed],
        "malformed": len(score.malformed),
        "false": len(score.false),
        "segmenter": segmenter,
        "refusal": refusal,
    }


def tabulate_scores(tabletops: Sequence[dict[str, Score]]) -> Rows:
    """Pool the objects of all tabletops for each capture. Surface error is the mean over found objects."""
    yield ["Capture", "Tabletops", "Found", "Merged or partial", "False", "Mean surface error", "Refused"]
    for capture in CAPTURES:
        scores = [tabletop[capture] for tabletop in tabletops]
        errors = [error for score in scores for error in score["surface_errors_m"].values()]
        total = len(errors) + sum(len(score["missed"]) for score in scores)
        yield [
            capture,
            str(len(scores)),
            f"{len(errors)} of {total} ({len(errors) / total:.0%})",
            str(sum(score["malformed"] for score in scores)),
            str(sum(score["false"] for score in scores)),
            f"{1000 * np.mean(errors):.2f} mm" if errors else "none",
            str(sum(score["refusal"] is not None for score in scores)),
        ]
