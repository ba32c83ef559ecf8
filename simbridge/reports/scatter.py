"""The scatter plot of real against simulated success."""

from itertools import cycle
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from simbridge.correlation.agreement import Agreement
from simbridge.correlation.study import Correlation

# Seven markers against ten colours, so that 70 tasks pass before a look repeats.
MARKERS = "os^DvPX"
MOST_NAMED_POINTS = 12
MOST_LEGEND_ENTRIES = 20
LONGEST_NAME = 50


def write_scatter(correlation: Correlation, path: Path) -> None:
    """A point for each policy on each task. A bare `Figure` draws through Agg, and needs no display."""
    figure = Figure(figsize=(5.5, 5.5), dpi=150)
    axes = figure.subplots()
    axes.plot((0, 1), (0, 1), color="0.6", linestyle="--", linewidth=1, zorder=1)
    looks = zip(cycle(map(colormaps["tab10"], range(10))), cycle(MARKERS))
    handles, labels = [], []
    for (task, agreement), (color, marker) in zip(correlation.tasks.items(), looks, strict=False):
        sim, real = zip(*((p.sim, p.real) for p in correlation.pairs if p.task == task), strict=True)
        handles.append(
            axes.scatter(sim, real, 48, color=color, marker=marker, alpha=0.85, edgecolors="white")
        )
        labels.append(f"{_literal(task)}\n{_figures(agreement)}")
    if len(correlation.pairs) <= MOST_NAMED_POINTS:
        names: dict[tuple[float, float], list[str]] = {}
        for pair in correlation.pairs:
            names.setdefault((pair.sim, pair.real), []).append(_literal(pair.policy))
        for point, policies in names.items():
            offset, side = (-6, "right") if point[0] > 0.7 else (6, "left")
            axes.annotate(
                ", ".join(policies), point, (offset, 2), textcoords="offset points", size=8, ha=side
            )
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), aspect="equal")
    axes.set(xlabel="Success in simulation", ylabel="Success on the real robot")
    axes.set_title(
        f"Mean over tasks: {_figures(correlation.mean_over_tasks)}\nPooled: {_figures(correlation.pooled)}",
        fontsize=10,
        loc="left",
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    shown = slice(MOST_LEGEND_ENTRIES)
    title = f"The first {MOST_LEGEND_ENTRIES} tasks" if len(labels) > MOST_LEGEND_ENTRIES else None
    axes.legend(
        handles[shown],
        labels[shown],
        title=title,
        loc="upper left",
        bbox_to_anchor=(1.02, 1),
        fontsize=8,
        frameon=False,
    )
    figure.savefig(path, bbox_inches="tight")


def _figures(agreement: Agreement) -> str:
    values = (agreement.figures["pearson"], agreement.figures["mmrv"])
    return "r {}, MMRV {}".format(*("undefined" if value is None else f"{value:.3f}" for value in values))


def _literal(name: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return (name if len(name) <= LONGEST_NAME else name[:LONGEST_NAME] + "...").replace("$", r"\$")
