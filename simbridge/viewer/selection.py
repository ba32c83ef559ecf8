"""Hold the user's selection, and mark it in the scene."""

from dataclasses import replace
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.scene.reader import read_triangles
from simbridge.sim.world import World
from simbridge.viewer.drawing import LINE_STYLE, ViserScene
from simbridge.viewer.overlays import outline_box, outline_cut
from simbridge.viewer.picking import Pick

MAGENTA, CYAN = (255, 0, 200), (0, 220, 255)
MARKER_RADIUS_M = 0.006
MIN_PIECE_SHARE = 0.15  # A cut nearer to an object's end is not suggested.


def read_bounds(world: World, name: str) -> np.ndarray:
    """Return the (2, 3) bounds of an object or a fixture, in its own frame."""
    entry = next(entry for entry in world.manifest.objects + world.manifest.fixtures if entry.name == name)
    vertices = read_triangles(world.folder / entry.mesh).vertices
    return np.array([vertices.min(axis=0), vertices.max(axis=0)])


def suggest_cut_axis(bounds: np.ndarray, point: np.ndarray, preferred: int) -> int:
    """Return `preferred`, unless that cut through `point` only grazes the object, as on a face across it."""
    shares = np.minimum(point - bounds[0], bounds[1] - point) / np.ptp(bounds, axis=0)
    return preferred if shares[preferred] >= MIN_PIECE_SHARE else int(shares.argmax())


class Selection:
    """One point, robot or camera, or any number of objects."""

    def __init__(self) -> None:
        self.picks: list[Pick] = []

    @property
    def single(self) -> Pick | None:
        return self.picks[0] if len(self.picks) == 1 else None

    @property
    def object_names(self) -> list[str]:
        return [pick.name for pick in self.picks if pick.kind == "object"]

    def select(self, pick: Pick | None) -> None:
        self.picks = [] if pick is None else [pick]

    def toggle(self, pick: Pick | None) -> None:
        """Add an object to the selected ones, or take it out. Anything else is ignored."""
        if pick is not None and pick.kind == "object":
            others = [each for each in self.picks if each.kind == "object" and each.name != pick.name]
            self.picks = others if pick.name in self.object_names else [*others, pick]

    def rename(self, name: str) -> None:
        self.picks = [replace(pick, name=name) for pick in self.picks]

    def drop_missing(self, world: World) -> None:
        """Keep only the objects that `world` has, and points of the static scene."""
        names = world.bodies_by_name()
        self.picks = [
            pick
            for pick in self.picks
            if pick.kind in ("background", "unscanned") or (pick.kind == "object" and pick.name in names)
        ]

    def is_one_of(self, *kinds: str) -> bool:
        return self.single is not None and self.single.kind in kinds

    def require(self, *kinds: str) -> Pick:
        if self.single is None or self.single.kind not in kinds:
            raise InputError("That does not apply to the selection. Click in the scene first.")
        return self.single

    def describe(self) -> str:
        if not self.picks:
            return "Click an object, a surface or a camera. Shift-click selects more objects."
        pick = self.picks[0]
        place = ", ".join(f"{value:z.3f}" for value in pick.point)
        subjects = {
            "object": " and ".join(self.object_names),
            "robot": "the robot",
            "camera": f"the camera {pick.name}",
            "background": f"the background at ({place})",
            "unscanned": f"({place}), where the scan saw nothing",
        }
        return f"Selected: {subjects[pick.kind]}"


class SelectionMarks:
    """Draws a dot at each pick, a box around each selected object, and the cut that a split would make."""

    def __init__(self, api: Any, drawing: ViserScene) -> None:
        self._api, self._drawing = api, drawing
        self._handles: list[Any] = []

    def clear(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def draw(self, selection: Selection, world: World, cut_axis: int) -> None:
        self.clear()
        entities = {entity.name: entity for entity in world.entities.of_kind("object", "fixture")}
        for pick in selection.picks:
            parent = ""
            if pick.kind == "object":
                entity = entities[pick.name]
                parent = self._drawing.get_frame_name(entity)
                bounds = read_bounds(world, pick.name)
                self._add_lines(f"{parent}/box", outline_box(bounds), MAGENTA)
                if pick is selection.single:
                    self._add_lines(
                        f"{parent}/cut", outline_cut(bounds, cut_axis, pick.point[cut_axis]), CYAN
                    )
            dot = self._api.add_icosphere(f"{parent}/pick", MARKER_RADIUS_M, MAGENTA, position=pick.point)
            self._handles.append(dot)

    def _add_lines(self, name: str, segments: np.ndarray, color: tuple[int, int, int]) -> None:
        self._handles.append(self._api.add_line_segments(name, segments, color, **LINE_STYLE))
