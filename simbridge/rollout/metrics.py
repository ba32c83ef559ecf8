"""Measures of an episode that a real robot can log too, with no more than its encoders and a camera."""

import numpy as np

from simbridge.envs.simulation import Simulation

EPISODE_METRICS = ("tracking_error_rad", "brightness", "warmth")  # docs/diagnosis.md defines them.


class EpisodeMetrics:
    """Measures the joints' tracking error, and the brightness and warmth of the first camera image."""

    def __init__(self, env: Simulation) -> None:
        self._env, self._errors = env, list[np.ndarray]()
        self._goal: np.ndarray | None = None
        camera = f"rgb_{env.world.manifest.cameras[0].name}"
        self._color = env.observe([camera])[camera].mean(axis=(0, 1))

    def update(self, action: np.ndarray) -> None:
        """Record the tracking error of the previous action. Call this before `action` is applied."""
        angles = self._env.world.robot.read_encoders()
        if self._goal is not None:
            self._errors.append(self._goal - angles)
        self._goal = self._env.actions.decode(action, angles)["arm"]

    def compute(self) -> dict[str, float]:
        red, _, blue = self._color
        tracking = np.sqrt(np.mean(np.square(self._errors or [np.zeros(1)])))
        return dict(zip(EPISODE_METRICS, map(float, (tracking, self._color.mean(), red - blue)), strict=True))
