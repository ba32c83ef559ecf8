"""What all plots share."""

from matplotlib.axes import Axes

LONGEST_NAME = 40


def literal(name: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return (name if len(name) <= LONGEST_NAME else name[:LONGEST_NAME] + "...").replace("$", r"\$")


def tidy(axes: Axes) -> None:
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
