"""Draw the path of a scan's camera, as text or as a plot."""

from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.inspect import SIDES, ScanPreview

TEXT_COLUMNS, TEXT_ROWS = 45, 17  # A character is about twice as high as it is wide.
MAX_ARROWS = 60
PATH_COLOR, UNSEEN_COLOR = "#1f6feb", "#d1242f"


def draw_as_text(preview: ScanPreview) -> list[str]:
    """Return lines of text that show the path from above, with the front of the scene at the bottom."""
    positions = preview.cameras[:, :2, 3]
    low, high = np.minimum(positions.min(axis=0), 0), np.maximum(positions.max(axis=0), 0)
    width = max(float(((high - low) / (TEXT_COLUMNS - 1, 2 * (TEXT_ROWS - 1))).max()), 1e-3)

    def cell(point: np.ndarray) -> tuple[int, int]:
        return round((high[1] - point[1]) / (2 * width)), round((point[0] - low[0]) / width)

    marks = {cell(position): "o" for position in positions}
    marks |= {cell(np.zeros(2)): "+", cell(positions[-1]): "E", cell(positions[0]): "S"}
    rows = range(max(row for row, _ in marks) + 1)
    return ["".join(marks.get((row, column), " ") for column in range(TEXT_COLUMNS)).rstrip() for row in rows]


def write_path_plot(preview: ScanPreview, path: Path) -> None:
    """Plot the path from above and from the front, on top of the scan's point cloud."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Wedge

    positions, directions = preview.cameras[:, :3, 3], preview.cameras[:, :3, 2]
    extent = 1.3 * max(float(np.linalg.norm(positions, axis=1).max()), 0.05)
    near = np.flatnonzero((np.abs(preview.points) < extent).all(axis=1))
    figure = Figure((12, 6), dpi=110, layout="constrained")
    step = -(-len(positions) // MAX_ARROWS)
    above, front = figure.subplots(1, 2)
    panels = [(above, "From above", 1, (0, 0, 1)), (front, "From the front", 2, (0, -1, 0))]
    for axes, title, up, nearness in panels:
        rows = near[np.argsort(preview.points[near] @ nearness)]
        shown = [0, up]
        axes.scatter(
            *preview.points[rows][:, shown].T, c=preview.colors[rows], s=3, linewidths=0, rasterized=True
        )
        axes.plot(*positions[:, shown].T, ".-", color=PATH_COLOR, linewidth=1, markersize=4, label="Camera")
        arrows = (*positions[::step, shown].T, *(0.1 * extent * directions[::step, shown]).T)
        axes.quiver(*arrows, color=PATH_COLOR, angles="xy", scale_units="xy", scale=1, width=0.003)
        axes.plot(
            *positions[0, shown], "o", color="#1a7f37", markeredgecolor="white", markersize=10, label="Start"
        )
        limits = (-extent, extent)
        axes.set(title=title, xlim=limits, ylim=limits, aspect="equal", xlabel="m", ylabel="m")
    front.set_ylim(-0.4 * extent, 1.6 * extent)
    degrees = 360 / len(SIDES)
    for turn, side in enumerate(side for side in preview.list_unseen_sides() if side in SIDES):
        start = (SIDES.index(side) - 0.5) * degrees - 90
        label = "_" if turn else "Not seen from here"
        above.add_patch(
            Wedge((0, 0), extent, start, start + degrees, width=extent / 14, color=UNSEEN_COLOR, label=label)
        )
    figure.legend(*above.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=path.suffix.lstrip(".") or "png")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot write the picture {path} ({error}). Give a file that ends in .png."
        ) from error
