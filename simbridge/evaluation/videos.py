"""Film an episode by playing its actions again."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from simbridge.environment import SceneEnv
from simbridge.evaluation.episodes import Episode
from simbridge.native_output import silenced
from simbridge.physics.actions import CONTROL_RATE
from simbridge.sensors.framing import resized

PANEL_SIZE = 360
CAPTION_HEIGHT = 28
WHITE, GREEN, RED = (255, 255, 255), (90, 230, 110), (255, 110, 100)

# The last frame stays this long, so that the outcome can be read.
CLOSING_FRAMES = CONTROL_RATE // 2


def write_video(env: SceneEnv, episode: Episode, path: Path) -> None:
    """A WebM file, which browsers play, of all cameras side by side in real time."""
    frames = _frames(env, episode)
    first = next(frames)
    with silenced():  # FFmpeg complains of the codec's tag, and then picks the right one.
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"VP80"), CONTROL_RATE, first.shape[1::-1])
    if not writer.isOpened():
        raise OSError(f"OpenCV cannot write {path}. It needs FFmpeg with VP8, as its wheels on PyPI have.")
    try:
        for frame in chain([first], frames):
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    finally:
        writer.release()


def _frames(env: SceneEnv, episode: Episode) -> Iterator[np.ndarray]:
    caption = f"{episode.trial.policy}: {env.task.instruction}"
    env.reset(seed=episode.trial.seed)
    for action in episode.actions:
        yield _captioned(_panels(env), caption, WHITE)
        env.step(action)
    outcome, color = ("success", GREEN) if episode.success else ("failure", RED)
    yield from [_captioned(_panels(env), f"{caption} ({outcome})", color)] * CLOSING_FRAMES


def _panels(env: SceneEnv) -> np.ndarray:
    cameras = [resized(camera, PANEL_SIZE) for camera in env.world.manifest.cameras]
    images = [env.observer.rig.draw(camera, env.start.goal).rgb for camera in cameras]
    height = max(len(image) for image in images)
    return np.hstack([np.pad(image, ((0, height - len(image)), (0, 0), (0, 0))) for image in images])


def _captioned(image: np.ndarray, text: str, color: tuple[int, int, int]) -> np.ndarray:
    strip = np.zeros((CAPTION_HEIGHT, *image.shape[1:]), np.uint8)
    cv2.putText(strip, text, (8, CAPTION_HEIGHT - 9), cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA)
    return np.vstack([image, strip])
