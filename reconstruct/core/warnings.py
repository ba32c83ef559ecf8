"""Structured warnings about possible problems in a scan or a built scene."""

from dataclasses import dataclass

# The codes that editing, rebuilding and grading act on. docs/scene-format.md lists all codes.
UNSTABLE_OBJECT = "unstable_object"
COARSE_COLLISION = "coarse_collision"
ROBOT_PLACEMENT = "robot_placement"
NO_PERCEPTUAL_DISTANCE = "no_perceptual_distance"


@dataclass(frozen=True)
class BuildWarning:
    """A warning about a scan or a scene. Programs test `code` and `subject`, and only display `text`."""

    code: str  # The kind of problem. It stays the same when the text is reworded.
    text: str
    subject: str | None = None  # The name of the object or link, or None for the scan or scene as a whole.

    def __str__(self) -> str:
        return self.text
