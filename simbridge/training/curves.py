"""Write a training run's learning curves as a CSV table and as plots."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reconstruct.runtime.atomic_output import replace_file
from simbridge.pages.images import style_axes
from simbridge.randomization.adr import ADR, SIDES
from simbridge.tables.writing import write_csv

CurveRow = dict[str, float]

RATE_STYLES = {
    "training_success": ("Success in training", {"color": "0.65"}),
    "progress": ("Progress in evaluation", {"color": "tab:orange", "marker": "."}),
    "success": ("Success in evaluation", {"color": "tab:blue", "marker": "o"}),
}
PANEL_COLUMNS = 5


def write_curves(folder: Path, rows: Sequence[CurveRow], adr: ADR | None) -> None:
    first = dict.fromkeys(["step", "seconds"])
    write_csv(folder / "curves.csv", [first | {name: round(row[name], 5) for name in row} for row in rows])
    _save_figure(_plot_learning_curves(rows), folder / "curves.png")
    if adr is not None:
        _save_figure(_plot_adr_ranges(rows, adr), folder / "ranges.png")


def _extract_series(rows: Sequence[CurveRow], name: str) -> tuple[list[float], list[float]]:
    return [row["step"] for row in rows if name in row], [row[name] for row in rows if name in row]


def _plot_learning_curves(rows: Sequence[CurveRow]) -> Figure:
    has_loss = any("loss" in row for row in rows)
    figure = Figure(figsize=(5.5 * (1 + has_loss), 3.6), dpi=120, layout="constrained")
    panels = figure.subplots(1, 1 + has_loss, squeeze=False, sharex=True)[0]
    for name, (label, style) in RATE_STYLES.items():
        if (series := _extract_series(rows, name))[0]:
            panels[0].plot(*series, label=label, **style)
    panels[0].set(ylim=(-0.03, 1.03), xlim=(0, 1.03 * rows[-1]["step"] + 1))
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    if panels[0].lines:
        panels[0].legend(frameon=False, fontsize=9)
    if has_loss:
        panels[1].plot(*_extract_series(rows, "loss"))
        panels[1].set(ylabel="Cloning loss", ylim=(0, None))
    for axes in panels:
        axes.set_xlabel("Step")
        style_axes(axes)
    return figure


def _plot_adr_ranges(rows: Sequence[CurveRow], adr: ADR) -> Figure:
    """Plot each ADR parameter's range over training, for the first object if it applies to several."""
    panel_rows = -(-len(adr.keys) // PANEL_COLUMNS)
    figure = Figure(figsize=(2.6 * PANEL_COLUMNS, 1.7 * panel_rows + 0.5), dpi=110, layout="constrained")
    panels = figure.subplots(panel_rows, PANEL_COLUMNS, squeeze=False).ravel()
    figure.suptitle("Each range over the steps of training. The dashed lines are its limits.", fontsize=10)
    for axes, (name, (key, *_)) in zip(panels, adr.keys.items(), strict=False):
        low, high = (
            [adr.compute_bound(key, side, row.get(f"{name}.{side}", 0.0)) for row in rows] for side in SIDES
        )
        axes.fill_between([row["step"] for row in rows], low, high, step="post", alpha=0.5)
        for side in SIDES:
            axes.axhline(adr.compute_bound(key, side, 1.0), color="0.5", linestyle="--", linewidth=0.8)
        axes.set_title(key.replace("$", r"\$"), fontsize=8)
        axes.tick_params(labelsize=7)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels[len(adr.keys) :]:
        axes.set_axis_off()
    return figure


def _save_figure(figure: Figure, path: Path) -> None:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    replace_file(path, png.getvalue())
