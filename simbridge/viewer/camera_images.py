"""Show the images that a policy would get, from simbridge's own renderer."""

import time
from typing import Any

import numpy as np

from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.snapshots import Snapshot

PANEL_WIDTH_PX = 230
MAX_RENDER_TIME_SHARE = 0.2  # The rest is left to physics.
MIN_VISIBLE_MOTION = 1e-4  # In any element of a pose matrix.


class CameraImages:
    """A panel with the image of each of a rig's cameras."""

    def __init__(self, gui: Any) -> None:
        self._gui = gui
        self.panel = gui.add_panel()
        self._tab = self.panel.add_tab("Policy's images")
        self.panel.float(x=15, y=-15, width=PANEL_WIDTH_PX)
        self._handles: dict[str, Any] = {}

    def load(self, rig: CameraRig) -> None:
        self._rig = rig
        self._shown: Snapshot | None = None
        self._due = 0.0
        for name in self._handles.keys() - rig.cameras.keys():
            self._handles.pop(name).remove()

    def update(self, snapshot: Snapshot) -> dict[str, np.ndarray]:
        """Render the cameras if anything has moved and there is time. Return the new images by camera."""
        started = time.monotonic()
        if started < self._due or not self._has_moved(snapshot):
            return {}
        (observation,) = self._rig.observe_each([f"rgb_{name}" for name in self._rig.cameras], [snapshot])
        images = {name: observation[f"rgb_{name}"] for name in self._rig.cameras}
        for name, image in images.items():
            if name in self._handles:
                self._handles[name].image = image
            else:
                with self._tab:
                    self._handles[name] = self._gui.add_image(image, label=name, format="png")
        if self._shown is not None:  # The first render also fills the renderer's caches.
            self._due = started + (time.monotonic() - started) / MAX_RENDER_TIME_SHARE
        self._shown = snapshot
        return images

    def _has_moved(self, snapshot: Snapshot) -> bool:
        if self._shown is None:
            return True
        return bool(np.abs(snapshot.scene_from_body - self._shown.scene_from_body).max() > MIN_VISIBLE_MOTION)
