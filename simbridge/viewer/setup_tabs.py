"""The controls that change the objects, the robot and the cameras."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.errors import unknown_name_error
from reconstruct.scene.manifest import Camera
from simbridge.sim.world import World
from simbridge.viewer import changes
from simbridge.viewer.selection import Selection, read_bounds, suggest_cut_axis
from simbridge.viewer.session import SetupSession
from simbridge.viewer.text import format_text

CUT_AXES = ("its length (x)", "its width (y)", "its height (z)")
PLACES = ("background", "unscanned")
POINTS = ("object", *PLACES)
UP = np.array([0.0, 0.0, 1.0])
DEFAULT_CAMERA_HEIGHT_M = 0.5
# After a camera takes the user's view, that view moves back and up, since the frustum would fill it.
VIEW_RETREAT_M = (0.0, -0.15, -0.3)


@dataclass(frozen=True)
class Action:
    """A button's action. `run` gets the client that pressed it, and returns a report."""

    run: Callable[[Any], str]
    applies: Callable[[], bool]
    progress: str = "Updating the preview..."


class Page(Protocol):
    session: SetupSession
    selection: Selection
    world: World

    def add_button(self, label: str, hint: str, action: Action) -> None: ...


class ObjectsTab:
    def __init__(self, gui: Any, page: Page) -> None:
        self._page = page
        self._session, self._selection = page.session, page.selection

        def is_object() -> bool:
            return self._selection.is_one_of("object")

        self._name = gui.add_text("Name", "")
        page.add_button("Rename", "Give the selected object this name.", Action(self._rename, is_object))
        self.cut_axis = gui.add_dropdown("Cut across", CUT_AXES, initial_value=CUT_AXES[2])
        self._pieces = [
            gui.add_text("First piece", "", hint="The piece below the cut, along that axis."),
            gui.add_text("Second piece", ""),
        ]
        split = Action(self._split, is_object, "Splitting...")
        page.add_button("Split", "Cut the object along the blue outline, through the clicked point.", split)
        self._new_name = gui.add_text("New object", "", hint="The name of an extracted or merged object.")
        progress = "Extracting, which can take a minute..."
        extract = Action(self._extract, lambda: self._selection.is_one_of("object", "background"), progress)
        hint = "Make a new object of what you clicked, in the background or in another object."
        page.add_button("Extract", hint, extract)
        merge = Action(self._merge, lambda: len(self._selection.object_names) > 1, "Merging...")
        page.add_button("Merge", "Join the objects that you selected with shift-clicks.", merge)
        page.add_button("Drop object", "Delete the selected object.", Action(self._drop, is_object))

    def fill_in(self) -> None:
        """Suggest names and a cut for the selection."""
        if self._selection.is_one_of("object"):
            pick, chosen = self._selection.require("object"), CUT_AXES.index(self.cut_axis.value)
            bounds = read_bounds(self._page.world, pick.name)
            self.cut_axis.value = CUT_AXES[suggest_cut_axis(bounds, pick.point, chosen)]
        name = next(iter(self._selection.object_names), "")
        self._name.value = name
        names = islice(changes.suggest_names(self._session, name), 2) if name else ("", "")
        for field, piece in zip(self._pieces, names, strict=True):
            field.value = piece
        self._new_name.value = next(changes.suggest_names(self._session, "object"))

    def _rename(self, _client: Any) -> str:
        old, new = self._selection.require("object").name, self._name.value.strip()
        changes.rename_object(self._session, old, new)
        self._selection.rename(new)
        return f"Renamed {old} to {new}."

    def _split(self, _client: Any) -> str:
        pick, axis = self._selection.require("object"), CUT_AXES.index(self.cut_axis.value)
        names = [field.value.strip() for field in self._pieces]
        changes.split_object(self._session, pick.name, names, "xyz"[axis], pick.point[axis])
        self._selection.select(None)
        return f"Split {pick.name} into {' and '.join(names)}."

    def _extract(self, _client: Any) -> str:
        pick, name = self._selection.require("object", "background"), self._new_name.value.strip()
        changes.extract_object(self._session, name, pick.point, pick.name or None)
        self._selection.select(None)
        return f"Extracted {name}."

    def _merge(self, _client: Any) -> str:
        names, name = self._selection.object_names, self._new_name.value.strip()
        changes.merge_objects(self._session, names, name)
        self._selection.select(None)
        return f"Merged {' and '.join(names)} into {name}."

    def _drop(self, _client: Any) -> str:
        name = self._selection.require("object").name
        changes.drop_object(self._session, name)
        return f"Dropped {name}."


class RobotTab:
    def __init__(self, gui: Any, page: Page) -> None:
        self._page = page
        gui.add_html(format_text("Click the table or the floor. The arm works between the green circles."))
        place = Action(self._place, lambda: page.selection.is_one_of(*PLACES))
        page.add_button("Stand here", "Put the base at the clicked point, facing the objects.", place)
        turn = Action(self._turn, lambda: page.selection.is_one_of(*POINTS))
        page.add_button("Face this point", "Turn the base towards the clicked point.", turn)

    def _place(self, _client: Any) -> str:
        changes.place_robot(self._page.session, self._page.selection.require(*PLACES).point)
        return "Placed the robot."

    def _turn(self, _client: Any) -> str:
        changes.turn_robot(self._page.session, _locate_point(self._page))
        return "Turned the robot."


class CamerasTab:
    def __init__(self, gui: Any, page: Page) -> None:
        self._page, self._session = page, page.session

        def has_point() -> bool:
            return page.selection.is_one_of(*POINTS)

        def always() -> bool:
            return True

        self.choice = gui.add_dropdown("Camera", [camera.name for camera in self._list_cameras()])
        hint = "Put the camera where you look from."
        page.add_button("Move to my view", hint, Action(self._move_to_view, always))
        hint = "Turn the camera towards the clicked point."
        page.add_button("Aim at this point", hint, Action(self._aim, has_point))
        self._height = gui.add_number("Height (m)", DEFAULT_CAMERA_HEIGHT_M, min=0.0, max=5.0, step=0.01)
        hint = "Put the camera at this height above the clicked point, facing the objects."
        page.add_button("Put above this point", hint, Action(self._put_above, has_point))
        self._degrees = gui.add_number("Field of view", 60.0, step=0.1, hint="Horizontal, in degrees.")
        page.add_button("Set field of view", "Change the lens.", Action(self._set_field_of_view, always))
        self._new_name = gui.add_text("New camera", "")
        page.add_button(
            "Add at my view", "Add a fixed camera where you look from.", Action(self._add, always)
        )
        page.add_button("Drop camera", "Remove the chosen camera.", Action(self._drop, always))

    def fill_in(self) -> None:
        """List the cameras, and show the field of view of the chosen one."""
        self.choice.options = [camera.name for camera in self._list_cameras()]
        camera = self._get_camera()
        self._degrees.value = round(2 * np.degrees(np.arctan(camera.width / 2 / camera.intrinsics[0][0])), 1)

    def _list_cameras(self) -> list[Camera]:
        return self._session.preview.final.manifest.cameras

    def _get_camera(self) -> Camera:
        cameras = {camera.name: camera for camera in self._list_cameras()}
        if self.choice.value not in cameras:
            raise unknown_name_error("camera", self.choice.value, cameras)
        return cameras[self.choice.value]

    def _move(self, eye: np.ndarray, target: np.ndarray, up: np.ndarray) -> str:
        camera = self._get_camera()
        changes.move_camera(self._session, camera, self._page.world.robot.scene_from_tool(), eye, target, up)
        return f"Moved the camera {camera.name}."

    def _move_to_view(self, client: Any) -> str:
        report = self._move(*_read_view(client))
        _retreat(client)
        return report

    def _aim(self, _client: Any) -> str:
        camera = self._get_camera()
        pose, up = np.array(camera.mount_from_camera), UP
        if camera.mount == "tool":
            pose = self._page.world.robot.scene_from_tool() @ pose
            up = -pose[:3, 1]
        return self._move(pose[:3, 3], _locate_point(self._page), up)

    def _put_above(self, _client: Any) -> str:
        eye = _locate_point(self._page) + self._height.value * UP
        return self._move(eye, changes.find_focus(self._page.world.manifest), UP)

    def _set_field_of_view(self, _client: Any) -> str:
        name = self._get_camera().name
        changes.set_field_of_view(self._session, name, self._degrees.value)
        return f"Set the field of view of {name}."

    def _add(self, client: Any) -> str:
        name = self._new_name.value.strip()
        changes.add_camera(self._session, name, *_read_view(client))
        _retreat(client)
        self.fill_in()
        self.choice.value = name
        return f"Added the camera {name}."

    def _drop(self, _client: Any) -> str:
        name = self._get_camera().name
        changes.drop_camera(self._session, name)
        return f"Dropped the camera {name}."


def _locate_point(page: Page) -> np.ndarray:
    return page.selection.require(*POINTS).locate(page.world)


def _read_view(client: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the position of a client's view, the point that it looks at, and its upward direction."""
    view = client.camera
    return view.position, view.look_at, Rotation.from_quat(view.wxyz, scalar_first=True).apply((0, -1, 0))


def _retreat(client: Any) -> None:
    view, target = client.camera, client.camera.look_at
    with client.atomic():
        view.position = view.position + Rotation.from_quat(view.wxyz, scalar_first=True).apply(VIEW_RETREAT_M)
        view.look_at = target
