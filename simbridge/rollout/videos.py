"""Film an episode by playing its actions again."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from simbridge.core.video import write_video
from simbridge.envs.config import PolicyInterface
from simbridge.envs.env import SceneEnv
from simbridge.rendering.camera_rig import resize_camera
from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.images import to_numpy
from simbridge.rendering.snapshots import Snapshot
from simbridge.rollout.episode import Episode

PANEL_SIZE_PX = 360
CAPTION_HEIGHT_PX = 28
RENDER_BATCH_SIZE = 8
WHITE, GREEN, RED = (255, 255, 255), (90, 230, 110), (255, 110, 100)

# The last frame stays this long, so that the outcome can be read.
LAST_FRAME_S = 0.45


def write_episode_video(env: SceneEnv, episode: Episode, path: Path) -> None:
    """Write a WebM file that shows all cameras side by side, in real time."""
    write_video(path, _render_frames(env, episode), episode.control.rate)


def _render_frames(env: SceneEnv, episode: Episode) -> Iterator[np.ndarray]:
    caption = f"{episode.trial.policy}: {env.instruction}"
    env.set_interface(PolicyInterface(control=episode.control))
    env.reset(seed=episode.trial.seed)
    for first in range(0, len(episode.actions), RENDER_BATCH_SIZE):
        snapshots = []
        for action in episode.actions[first : first + RENDER_BATCH_SIZE]:
            snapshots.append(env.snapshot())
            env.advance(action)
        yield from (_add_caption(image, caption, WHITE) for image in _render_panels(env.rig, snapshots))
    outcome, color = episode.failure.replace("_", " ") or episode.outcome, GREEN if episode.success else RED
    (last,) = _render_panels(env.rig, [env.snapshot()])
    yield from [_add_caption(last, f"{caption} ({outcome})", color)] * episode.control.count_steps(
        LAST_FRAME_S
    )


def _render_panels(rig: CameraRig, snapshots: Sequence[Snapshot]) -> np.ndarray:
    """(snapshots, H, W, 3), with the cameras side by side."""
    films = [
        to_numpy(rig.render(resize_camera(camera, PANEL_SIZE_PX), snapshots).rgb)
        for camera in rig.cameras.values()
    ]
    height = max(film.shape[1] for film in films)
    padded = [np.pad(film, ((0, 0), (0, height - film.shape[1]), (0, 0), (0, 0))) for film in films]
    return np.concatenate(padded, axis=2)


def _add_caption(image: np.ndarray, text: str, color: tuple[int, int, int]) -> np.ndarray:
    strip = np.zeros((CAPTION_HEIGHT_PX, *image.shape[1:]), np.uint8)
    cv2.putText(strip, text, (8, CAPTION_HEIGHT_PX - 9), cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA)
    return np.vstack([image, strip])
