"""The page that sets up a scene. It turns clicks into a session's changes, and shows their preview."""

import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from queue import SimpleQueue
from typing import Any

import numpy as np
import tomlkit
import torch

from reconstruct.core.errors import InputError
from simbridge.placement import find_unreachable_objects
from simbridge.rendering.scene_splats import load_scene_splats
from simbridge.rendering.snapshots import Snapshot
from simbridge.scene import Scene
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.viewer.animation import LivePhysics
from simbridge.viewer.changes import describe_corrections
from simbridge.viewer.drawing import ViserScene
from simbridge.viewer.picking import Picker
from simbridge.viewer.selection import Selection, SelectionMarks
from simbridge.viewer.session import SetupSession
from simbridge.viewer.setup_tabs import CUT_AXES, Action, CamerasTab, ObjectsTab, RobotTab
from simbridge.viewer.text import ERROR_COLOR, WARNING_COLOR, format_text

logger = logging.getLogger(__name__)

MAX_WARNINGS = 1000


class SetupPage:
    """All clients share one page. Their events are queued in order, and `tick` handles them."""

    def __init__(self, server: Any, session: SetupSession) -> None:
        self.session, self.selection = session, Selection()
        self._gui = gui = server.gui
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._buttons: list[tuple[Any, Action]] = []
        self._selected = gui.add_html("")
        tabs = gui.add_tab_group()
        with tabs.add_tab("Objects"):
            self._objects = ObjectsTab(gui, self)
        with tabs.add_tab("Robot's base"):
            RobotTab(gui, self)
        with tabs.add_tab("Cameras"):
            self._cameras = CamerasTab(gui, self)
        self._message = gui.add_html("")
        with gui.add_folder("Corrections"):
            self._corrections = gui.add_html("")
            self.add_button(
                "Undo", "Take back the last change.", Action(self._undo, lambda: session.can_undo)
            )
            self.add_button("Redo", "Make it again.", Action(self._redo, lambda: session.can_redo))
            save = Action(self._save, lambda: not session.is_saved, "Saving...")
            self.add_button("Save", "Write the corrections file. The scene stays as it is.", save)
        self.drawing = ViserScene(server)
        self._marks = SelectionMarks(server.scene, self.drawing)
        self._physics = LivePhysics(server)
        server.scene.on_click()(self._queue(self._click))
        server.scene.on_click(modifier="shift")(self._queue(self._click))
        self._objects.cut_axis.on_update(self._queue(lambda _: self._refresh()))
        self._cameras.choice.on_update(self._queue(lambda _: self._cameras.fill_in()))
        self._robot_warnings = self._load()
        self._message.content = format_text(*self._robot_warnings, color=WARNING_COLOR)
        self._snapshot = self._physics.tick()
        self._refresh()

    def close(self) -> None:
        self.world.close()
        if not self.session.is_saved:
            logger.warning("These corrections were not saved:\n%s", tomlkit.dumps(self.session.table))

    def add_button(self, label: str, hint: str, action: Action) -> None:
        button = self._gui.add_button(label, hint=hint)
        button.on_click(self._queue(partial(self._press, action)))
        self._buttons.append((button, action))

    def tick(self) -> Snapshot:
        """Handle the clients' events, advance the physics, and return the poses to display."""
        if self.session.is_outdated():
            self._run(self._reload, "Reading what another program changed...")
        while not self._jobs.empty():
            self._jobs.get()()
        self._snapshot = self._physics.tick()
        return self._snapshot

    def _queue(self, handle: Callable[[Any], None]) -> Callable[[Any], Any]:
        # viser calls a coroutine in the order of the events, and a plain function on any thread of a pool.
        async def put(event: Any) -> None:
            self._jobs.put(partial(handle, event))

        return put

    def _click(self, event: Any) -> None:
        cameras = self.world.manifest.cameras if self.drawing.is_shown("Cameras") else []
        positions = {camera.name: self._snapshot.scene_from_camera(camera)[:3, 3] for camera in cameras}
        ray = np.array(event.ray_origin), np.array(event.ray_direction)
        pick = self._picker.pick(*ray, positions, with_robot=self.drawing.is_shown("Robot"))
        if event.modifier is None:
            self.selection.select(pick)
        else:
            self.selection.toggle(pick)
        if pick is not None and pick.kind == "camera":
            self._cameras.choice.value = pick.name
        self._objects.fill_in()
        self._refresh()

    def _press(self, action: Action, event: Any) -> None:
        if action.applies():  # The second press of a double click may no longer apply.
            self._run(partial(action.run, event.client), action.progress)

    def _run(self, job: Callable[[], str], progress: str) -> None:
        """Run a job, show the preview that it leaves, and report its outcome."""
        for button, _ in self._buttons:
            button.disabled = True
        self._message.content = format_text(progress)
        before = self.session.preview.final
        with _record_warnings() as records:
            try:
                report = format_text(job())
            except InputError as error:
                report = format_text(str(error), color=ERROR_COLOR)
                records.clear()
            except Exception as error:  # Unsaved changes must outlive a fault.
                logger.exception("The change failed: %r", error)
                report = format_text(f"The change failed: {error!r}", color=ERROR_COLOR)
                records.clear()
            warnings = [record.getMessage() for record in records]
        if (after := self.session.preview.final) is not before:
            warnings += [warning.text for warning in after.warnings if warning not in before.warnings]
            self.world.close()
            known, self._robot_warnings = self._robot_warnings, self._load()
            if self._robot_warnings != known or after.manifest.robot != before.manifest.robot:
                warnings += self._robot_warnings
            self._snapshot = self._physics.tick()
            self.drawing.show(self._snapshot)
        self._refresh()
        self._message.content = report + format_text(*dict.fromkeys(warnings), color=WARNING_COLOR)

    def _load(self) -> list[str]:
        """Show and simulate the session's preview. Return what is wrong with the robot's place."""
        final, device = self.session.preview.final, torch.device("cpu")
        scene = Scene(
            final.folder, final.manifest, device, load_scene_splats(final.folder, final.manifest, device)
        )
        self.world = World(final.folder, final.manifest)
        warnings = []
        unreachable = find_unreachable_objects(self.world)
        if clearance.find_start_joints(self.world) is None:
            warnings.append("The robot has no room where it stands, and touches the scene.")
        elif unreachable:
            warnings.append(f"The robot cannot reach {', '.join(unreachable)}.")
        self._marks.clear()
        self.selection.drop_missing(self.world)
        self._physics.load(self.world)
        self._picker = Picker(self.world)
        self.drawing.load(scene, self.world, unreachable=unreachable)
        self._objects.fill_in()
        self._cameras.fill_in()
        return warnings

    def _refresh(self) -> None:
        """Show the selection and the corrections, and enable the buttons that apply."""
        session = self.session
        self._marks.draw(self.selection, self.world, CUT_AXES.index(self._objects.cut_axis.value))
        self._selected.content = format_text(self.selection.describe())
        lines = [f"{number}. {line}" for number, line in enumerate(describe_corrections(session.table), 1)]
        if not session.is_saved:
            state = format_text(f"Not yet saved to {session.file.path.name}", color=WARNING_COLOR)
        elif session.table:
            command = shlex.join(["simbridge", "edit", str(session.scene), str(session.file.path)])
            state = format_text(f"Saved. To change the scene, run: {command}")
        else:
            state = format_text("There are no corrections yet.")
        self._corrections.content = format_text(*lines) + state
        for button, action in self._buttons:
            button.disabled = not action.applies()

    def _undo(self, _client: Any) -> str:
        self.session.undo()
        self.selection.select(None)
        return "Took back the last change."

    def _redo(self, _client: Any) -> str:
        self.session.redo()
        self.selection.select(None)
        return "Made the change again."

    def _save(self, _client: Any) -> str:
        intended = self.session.file.path
        self.session.save()
        if (path := self.session.file.path) != intended:
            logger.warning("%s was left unchanged, because it could not be merged.", intended.name)
        logger.info("Saved %s", path)
        return f"Saved {path.name}."

    def _reload(self) -> str:
        try:
            self.session.reload()
        except InputError as error:
            raise InputError(f"Another program made a change that cannot be shown here: {error}") from error
        return "Another program changed the scene or the file. The page shows the new version."


@contextmanager
def _record_warnings() -> Iterator[list[logging.LogRecord]]:
    handler = BufferingHandler(MAX_WARNINGS)
    handler.setLevel(logging.WARNING)
    loggers = [logging.getLogger(package) for package in ("reconstruct", "simbridge")]
    for each in loggers:
        each.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        for each in loggers:
            each.removeHandler(handler)
