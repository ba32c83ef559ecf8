"""Serve the page, and keep it moving."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import viser

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import rotation_about_z
from reconstruct.runtime.native_output import silence_native_output
from simbridge.envs.env import make_env
from simbridge.placement import place_robot_and_cameras
from simbridge.reports.viewpoints import list_viewpoints
from simbridge.robots.control_modes import DEFAULT_CONTROL_RATE_HZ
from simbridge.rollout.replays import read_replay, replay_snapshots
from simbridge.scene import load_scene
from simbridge.sim.world import World
from simbridge.tasks.catalog import TASKS
from simbridge.viewer.access import LOOPBACK, TokenRelay, format_url, needs_token
from simbridge.viewer.drawing import LAYERS, ViserScene
from simbridge.viewer.playback import LivePhysics, Playback, SnapshotSource

INITIAL_VIEW_TRANSFORM = 1.1 * rotation_about_z(
    0.6
)  # Beside the first camera, which would otherwise be in the way.


def serve_viewer(
    folder: Path,
    episode: Path | None,
    host: str,
    port: int,
    announce: Callable[[str], None],
    own_task: str | None = None,
) -> NoReturn:
    """Runs until it is interrupted. `announce` gets the page's address once it is ready."""
    is_public = needs_token(host)
    scene, replay = load_scene(folder, "cpu"), None if episode is None else read_replay(episode)
    with ExitStack() as stack:
        if replay is None:
            manifest = place_robot_and_cameras(scene.folder, scene.manifest)
            world, moments = stack.enter_context(closing(World(scene.folder, manifest))), []
        else:
            if own_task is None and replay.task not in TASKS:  # A stored file never says what code to run.
                raise InputError(f"{episode} is of the task {replay.task!r}. Give its file with --task.")
            env = make_env(
                scene,
                own_task or replay.task,
                replay.target,
                destination=replay.destination,
                horizon=replay.horizon,
            )
            stack.callback(env.close)
            world, moments = env.world, replay_snapshots(replay, env)
        server = _start_server(LOOPBACK, 0) if is_public else _start_server(host, port)
        stack.callback(server.stop)
        url = format_url(host, server.get_port())
        if is_public:
            url = stack.enter_context(closing(TokenRelay(host, port, server.get_port()))).url
        drawing = ViserScene(server.scene, scene, world)
        drawing.goal.visible = replay is not None and env.context.marker() is not None
        _add_layer_checkboxes(server.gui, drawing)
        focus = scene.manifest.workspace.center()
        eye = np.array((world.manifest.cameras or list_viewpoints(scene.manifest))[0].mount_from_camera)[
            :3, 3
        ]
        server.initial_camera.position = focus + INITIAL_VIEW_TRANSFORM @ (eye - focus)
        server.initial_camera.look_at = focus
        show: SnapshotSource = (
            LivePhysics(server, world) if replay is None else Playback(server.gui, replay, moments)
        )
        announce(url)
        while True:
            due = time.monotonic() + 1 / (DEFAULT_CONTROL_RATE_HZ if replay is None else replay.control_rate)
            moment = show.tick()
            with server.atomic():
                drawing.show(moment)
            time.sleep(max(due - time.monotonic(), 0.005))


def _start_server(host: str, port: int) -> viser.ViserServer:
    with silence_native_output():  # It prints a banner.
        server = viser.ViserServer(host, port, label="simbridge", verbose=False)
    server.gui.configure_theme(show_share_button=False, show_logo=False)
    return server


def _add_layer_checkboxes(gui: Any, drawing: ViserScene) -> None:
    switches: dict[str, Any] = {}

    def apply(_: object = None) -> None:
        for name, switch in switches.items():
            for handle in drawing.layers[name]:
                handle.visible = switch.value

    with gui.add_folder("Show"):
        for name, shown in LAYERS.items():
            switches[name] = gui.add_checkbox(name, shown)
    for switch in switches.values():
        switch.on_update(apply)
    apply()
