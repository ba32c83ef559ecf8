"""What all plots share."""

from matplotlib.axes import Axes

MAX_LABEL_CHARS = 40


def escape_label(name: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return (name if len(name) <= MAX_LABEL_CHARS else name[:MAX_LABEL_CHARS] + "...").replace("$", r"\$")


def style_axes(axes: Axes) -> None:
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
