"""Pictures of the path that a scan's camera took."""

from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.inspect import SIDES, ScanPreview

TEXT_COLUMNS, TEXT_ROWS = 45, 17  # A character is about twice as high as it is wide.
MAX_ARROWS = 60
PATH_COLOR, UNSEEN_COLOR = "#1f6feb", "#d1242f"


def draw_as_text(sketch: ScanPreview) -> list[str]:
    """From above, with the front at the bottom."""
    eyes = sketch.cameras[:, :2, 3]
    low, high = np.minimum(eyes.min(axis=0), 0), np.maximum(eyes.max(axis=0), 0)
    width = max(float(((high - low) / (TEXT_COLUMNS - 1, 2 * (TEXT_ROWS - 1))).max()), 1e-3)

    def cell(place: np.ndarray) -> tuple[int, int]:
        return round((high[1] - place[1]) / (2 * width)), round((place[0] - low[0]) / width)

    marks = {cell(eye): "o" for eye in eyes} | {
        cell(np.zeros(2)): "+",
        cell(eyes[-1]): "E",
        cell(eyes[0]): "S",
    }
    rows = range(max(row for row, _ in marks) + 1)
    return ["".join(marks.get((row, column), " ") for column in range(TEXT_COLUMNS)).rstrip() for row in rows]


def write_path_plot(sketch: ScanPreview, path: Path) -> None:
    """From above and from the front, over the scan's own points."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Wedge

    eyes, looks = sketch.cameras[:, :3, 3], sketch.cameras[:, :3, 2]
    reach = 1.3 * max(float(np.linalg.norm(eyes, axis=1).max()), 0.05)
    near = np.flatnonzero((np.abs(sketch.points) < reach).all(axis=1))
    figure, step = Figure((12, 6), dpi=110, layout="constrained"), -(-len(eyes) // MAX_ARROWS)
    above, front = figure.subplots(1, 2)
    for axes, title, up, nearness in (
        (above, "From above", 1, (0, 0, 1)),
        (front, "From the front", 2, (0, -1, 0)),
    ):
        rows, shown = near[np.argsort(sketch.points[near] @ nearness)], [0, up]
        axes.scatter(
            *sketch.points[rows][:, shown].T, c=sketch.colors[rows], s=3, linewidths=0, rasterized=True
        )
        axes.plot(*eyes[:, shown].T, ".-", color=PATH_COLOR, linewidth=1, markersize=4, label="Camera")
        arrows = (*eyes[::step, shown].T, *(0.1 * reach * looks[::step, shown]).T)
        axes.quiver(*arrows, color=PATH_COLOR, angles="xy", scale_units="xy", scale=1, width=0.003)
        axes.plot(
            *eyes[0, shown], "o", color="#1a7f37", markeredgecolor="white", markersize=10, label="Start"
        )
        axes.set(
            title=title, xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", xlabel="m", ylabel="m"
        )
    front.set_ylim(-0.4 * reach, 1.6 * reach)
    degrees = 360 / len(SIDES)
    for turn, side in enumerate(side for side in sketch.unseen_sides() if side in SIDES):
        start, label = (SIDES.index(side) - 0.5) * degrees - 90, "_" if turn else "Not seen from here"
        above.add_patch(
            Wedge((0, 0), reach, start, start + degrees, width=reach / 14, color=UNSEEN_COLOR, label=label)
        )
    figure.legend(*above.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=path.suffix.lstrip(".") or "png")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot write the picture {path} ({error}). Give a file that ends in .png."
        ) from error
