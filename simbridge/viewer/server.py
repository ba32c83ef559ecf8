"""Serve the viewer, which either sets up a scene under live physics or replays an episode."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NoReturn

import numpy as np
import viser

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import rotation_about_z
from reconstruct.runtime.process import silence_native_output
from reconstruct.scene.manifest import Manifest
from simbridge.envs.env import SceneEnv, make_env
from simbridge.reports.viewpoints import list_viewpoints
from simbridge.robots.control_modes import DEFAULT_CONTROL_RATE_HZ
from simbridge.rollout.replays import Replay, read_replay, replay_snapshots
from simbridge.scene import Scene, load_scene, resolve_scene_folder
from simbridge.tasks.catalog import TASKS
from simbridge.viewer.access import LOOPBACK, TokenRelay, format_url, needs_token
from simbridge.viewer.animation import Playback
from simbridge.viewer.drawing import ViserScene
from simbridge.viewer.origins import refuse_other_origins
from simbridge.viewer.session import SetupSession
from simbridge.viewer.setup_page import SetupPage

# The view starts beside the first fixed camera, whose frustum would otherwise block it.
INITIAL_VIEW_TRANSFORM = 1.1 * rotation_about_z(0.6)
VIEW_FIELD_OF_VIEW_RAD = np.radians(60)  # Vertical.


class UnsharedServer(viser.ViserServer):
    """Never opens viser's public tunnel. Any client may request it, and it would bypass the token."""

    def request_share_url(self, verbose: bool = True) -> None:
        return None


def serve_viewer(
    folder: Path,
    episode: Path | None,
    host: str,
    port: int,
    announce: Callable[[str], None],
    custom_task: str | None = None,
    corrections: Path | None = None,
) -> NoReturn:
    """Serve the viewer until interrupted. `announce` is called with its URL once it is ready.

    `corrections` is the file that the page continues and saves. The page cannot choose another.
    """
    is_public = needs_token(host)
    if episode is not None and corrections is not None:
        raise InputError("A replay cannot be corrected. Give either --replay or --corrections.")
    with ExitStack() as stack:
        source: SetupPage | Playback
        if episode is None:
            session = stack.enter_context(closing(SetupSession(resolve_scene_folder(folder), corrections)))
            server, url = _open_server(stack, host, port, is_public)
            source = stack.enter_context(closing(SetupPage(server, session)))
            drawing, manifest, rate = source.drawing, session.preview.final.manifest, DEFAULT_CONTROL_RATE_HZ
        else:
            scene, replay = load_scene(folder, "cpu"), read_replay(episode)
            env = stack.enter_context(closing(_make_replay_env(scene, replay, episode, custom_task)))
            snapshots = replay_snapshots(replay, env)
            server, url = _open_server(stack, host, port, is_public)
            drawing, manifest, rate = ViserScene(server), env.world.manifest, replay.control_rate
            drawing.load(scene, env.world, env.context.marker())
            source = Playback(server.gui, replay, snapshots)
        server.initial_camera.position, server.initial_camera.look_at = choose_initial_view(manifest)
        server.initial_camera.fov = VIEW_FIELD_OF_VIEW_RAD
        announce(url)
        while True:
            due = time.monotonic() + 1 / rate
            drawing.show(source.tick())
            time.sleep(max(due - time.monotonic(), 0.005))


def choose_initial_view(manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
    """Return the position from which the page first looks, and the point that it looks at."""
    focus = manifest.workspace.center()
    cameras = [camera for camera in manifest.cameras if camera.mount == "scene"] or list_viewpoints(manifest)
    eye = np.array(cameras[0].mount_from_camera)[:3, 3]
    return focus + INITIAL_VIEW_TRANSFORM @ (eye - focus), focus


def _make_replay_env(scene: Scene, replay: Replay, episode: Path, custom_task: str | None) -> SceneEnv:
    if custom_task is None and replay.task not in TASKS:  # Never run code that a stored file names.
        raise InputError(f"{episode} is of the task {replay.task!r}. Give its file with --task.")
    task = custom_task or replay.task
    starts = None if replay.start is None else [replay.start]
    return make_env(
        scene,
        task,
        replay.target,
        destination=replay.destination,
        horizon=replay.horizon,
        instruction=replay.task,  # No policy reads it, so the default's warning would mislead.
        starts=starts,
    )


def _open_server(stack: ExitStack, host: str, port: int, is_public: bool) -> tuple[viser.ViserServer, str]:
    """Start viser, behind a relay if `host` is public. Return it and its URL. `stack` stops both."""
    address = (LOOPBACK, 0) if is_public else (host, port)
    names = None if is_public else {"localhost", host.lower()}
    with silence_native_output(), refuse_other_origins(names):  # viser prints a banner.
        server = UnsharedServer(*address, label="simbridge", verbose=False)
    stack.callback(server.stop)
    server.gui.configure_theme(show_share_button=False, show_logo=False)
    if is_public:
        return server, stack.enter_context(closing(TokenRelay(host, port, server.get_port()))).url
    return server, format_url(host, server.get_port())
