"""Write the output folder of `correlate`: JSON, plots, and the report as HTML and Markdown."""

import json
import logging
import shutil
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from reconstruct.runtime.atomic_output import (
    AtomicOutput,
    disown_files,
    list_output_files,
    open_atomic_output,
    read_receipt,
)
from reconstruct.runtime.progress import report_if_slow
from simbridge.correlation.correlate import Correlation, PairedRates, correlate_sides
from simbridge.correlation.metrics import METRICS
from simbridge.pages.html import write_page
from simbridge.pages.images import EmbeddedImage, escape_label, style_axes
from simbridge.tables.rows import Table

logger = logging.getLogger(__name__)

# Seven markers and ten colors give 70 tasks a distinct style.
MARKERS = "os^DvPX"
MAX_NAMED_POINTS, MAX_POINTS_WITH_BARS = 12, 30
MAX_TASKS_SHOWN = 20
PLOTTED_METRICS = ("pearson", "mmrv", "bias")
SCATTER_NAME, INTERVALS_NAME = "scatter.png", "intervals.png"

OUTPUT_KIND = "correlation"
OUTDATED_FOLDER, NOTICE_NAME = "outdated", "NO_REPORT.txt"


def write_report(correlation: Correlation, folder: Path) -> None:
    values = {"study": correlation, "metrics": METRICS}
    plots = {
        "scatter": EmbeddedImage.from_figure(_plot_scatter(correlation), folder / SCATTER_NAME),
        "intervals": EmbeddedImage.from_figure(_plot_intervals(correlation), folder / INTERVALS_NAME),
    }
    write_page(folder / "report.html", "correlation.html", **values, **plots)
    write_page(
        folder / "report.md", "correlation.md", **values, scatter=SCATTER_NAME, intervals=INTERVALS_NAME
    )


def _plot_scatter(correlation: Correlation) -> Figure:
    """Plot real against simulated rates, with a point for each policy on each task."""
    figure = Figure(figsize=(5.5, 5.5), dpi=130)
    axes = figure.subplots()
    axes.plot((0, 1), (0, 1), color="0.6", linestyle="--", linewidth=1, zorder=1)
    styles = zip(cycle(map(colormaps["tab10"], range(10))), cycle(MARKERS))
    handles = []
    for task, (color, marker) in zip(correlation.tasks, styles, strict=False):
        pairs = [pair for pair in correlation.pairs if pair.task == task]
        for pair in pairs if len(correlation.pairs) <= MAX_POINTS_WITH_BARS else []:
            bar: dict[str, Any] = {"color": color, "alpha": 0.3, "linewidth": 1}
            axes.plot(pair.sim_interval or (), [pair.real] * len(pair.sim_interval or ()), **bar)
            axes.plot([pair.sim] * len(pair.real_interval or ()), pair.real_interval or (), **bar)
        sim, real = zip(*((pair.sim, pair.real) for pair in pairs), strict=True)
        handles.append(axes.scatter(sim, real, 48, color=color, marker=marker, edgecolors="white", zorder=3))
    if len(correlation.pairs) <= MAX_NAMED_POINTS:
        _name_points(axes, correlation.pairs)
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), aspect="equal")
    axes.set(xlabel=f"{correlation.measure.capitalize()} in simulation", ylabel=f"Real {correlation.measure}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    style_axes(axes)
    labels = [escape_label(task) for task in correlation.tasks][:MAX_TASKS_SHOWN]
    title = f"The first {MAX_TASKS_SHOWN} tasks" if len(handles) > len(labels) else None
    position: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.02, 1)}
    axes.legend(handles[: len(labels)], labels, title=title, fontsize=9, frameon=False, **position)
    return figure


def _name_points(axes: Axes, pairs: Sequence[PairedRates]) -> None:
    names: dict[tuple[float, float], list[str]] = {}
    for pair in pairs:
        names.setdefault((pair.sim, pair.real), []).append(escape_label(pair.policy))
    for point, policies in names.items():
        offset, side = (-6, "right") if point[0] > 0.7 else (6, "left")
        axes.annotate(", ".join(policies), point, (offset, 3), textcoords="offset points", size=8, ha=side)


def _plot_intervals(correlation: Correlation) -> Figure:
    """Plot each metric and its interval, with a gray bar for the range that a perfect simulator shows."""
    groups = correlation.groups()
    groups = groups[: min(MAX_TASKS_SHOWN, len(correlation.tasks))] + groups[len(correlation.tasks) :]
    figure = Figure(figsize=(10, 1.2 + 0.36 * len(groups)), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(PLOTTED_METRICS), sharey=True)
    for axes, name in zip(panels, PLOTTED_METRICS, strict=True):
        for row, (_, group) in enumerate(groups):
            if ceiling := group.ceiling.get(name):
                axes.barh(row, ceiling.high - ceiling.low, 0.7, ceiling.low, color="0.87")
            if name in group.intervals:
                axes.plot(group.intervals[name], (row, row), color="tab:blue", linewidth=2)
                axes.plot(group.metrics[name], row, "o", color="tab:blue")
        axes.use_sticky_edges = False
        axes.set_title(METRICS[name].label, fontsize=10)
        style_axes(axes)
    panels[0].set_yticks(np.arange(len(groups)), [escape_label(name) for name, _ in groups], fontsize=9)
    panels[0].set_ylim(len(groups) - 0.4, -0.6)
    return figure


def correlate_into(tables: Sequence[tuple[Table, str | None]], out: Path) -> Correlation:
    """Correlate the tables, each given with its domain or None, and write the report to `out`.

    If the tables are refused, an earlier report moves to `outdated/`, so that it is not taken as current.
    """
    with open_atomic_output(out, OUTPUT_KIND) as output:
        try:
            correlation = correlate_sides(tables)
        except Exception as error:
            _move_report_aside(output, str(error))
            raise
        with report_if_slow("Writing the report"):
            (output.draft / "correlation.json").write_text(json.dumps(correlation.to_dict(), indent=2) + "\n")
            write_report(correlation, output.draft)
        if (earlier := output.read_previous_receipt()) is not None:
            disown_files(output.out, OUTPUT_KIND, set(earlier.list_changed_files(output.out)))
        output.commit()
    return correlation


def withdraw_report(out: Path, reason: str) -> None:
    """Move the report in `out`, if there is one, to `outdated/`, and leave a notice that gives the reason."""
    if read_receipt(out, OUTPUT_KIND) is not None:
        with open_atomic_output(out, OUTPUT_KIND) as output:
            _move_report_aside(output, reason)


def _move_report_aside(output: AtomicOutput, reason: str) -> None:
    """Move the report to `outdated/`. The next report deletes it, except files that the user edited."""
    earlier = output.read_previous_receipt()
    if earlier is None:
        return
    edited = set(earlier.list_changed_files(output.out))
    moved = {
        name: f"{OUTDATED_FOLDER}/{Path(name).name}"
        for name in (earlier.files & list_output_files(output.out)) - {NOTICE_NAME}
    }
    (output.draft / OUTDATED_FOLDER).mkdir()
    for name, destination in moved.items():
        shutil.copy2(output.out / name, output.draft / destination)
    notice = (
        f"There is no report of the latest tables. {reason}\nThe earlier report is in {OUTDATED_FOLDER}/.\n"
    )
    (output.draft / NOTICE_NAME).write_text(notice, encoding="utf-8", errors="replace")
    disown_files(output.out, OUTPUT_KIND, edited & {NOTICE_NAME})
    output.commit()
    disown_files(output.out, OUTPUT_KIND, {moved[name] for name in edited & moved.keys()})
    logger.warning("The earlier report no longer holds, and is now in %s.", output.out / OUTDATED_FOLDER)
