"""A task in a scene, as a Gymnasium environment."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from reconstruct.errors import unknown_name
from simbridge.physics.actions import CONTROL_RATE
from simbridge.physics.world import World
from simbridge.placement import furnish
from simbridge.scene import Scene, SceneLike, as_scene
from simbridge.sensors.cameras import CameraRig
from simbridge.sensors.framing import resized
from simbridge.sensors.images import to_numpy
from simbridge.sensors.snapshots import Snapshot
from simbridge.simulation import Simulation
from simbridge.tasks.catalog import make_task, task_class
from simbridge.tasks.task import Task

RENDER_MODES = ["rgb_array"]
RENDER_SIZE = 480


class SceneEnv(Simulation):
    """`docs/simulation.md` describes the observations, the actions and the tasks."""

    metadata = {"render_modes": RENDER_MODES, "render_fps": CONTROL_RATE}  # noqa: RUF012

    def __init__(
        self, scene: Scene, task: Task, observations: Iterable[str] = (), render_mode: str | None = None
    ) -> None:
        self.device, self.render_mode = scene.device, render_mode
        self.rig = rig = CameraRig(scene.splats, task.world, task.marker())
        super().__init__(task, lambda names, snapshot: rig.observe_each(names, [snapshot])[0], observations)

    def render(self) -> Any:
        """What the first camera sees, enlarged: a uint8 image, or None without a render mode."""
        return None if self.render_mode is None else self.frames([self.snapshot()])[0]

    def frames(self, snapshots: Sequence[Snapshot]) -> np.ndarray:
        """What `render` shows, for each of a batch of moments."""
        return to_numpy(self.rig.draw(resized(self.world.manifest.cameras[0], RENDER_SIZE), snapshots).rgb)


def make_env(
    scene: SceneLike,
    task: str,
    target: str | None = None,
    *,
    observations: Iterable[str] = (),
    render_mode: str | None = None,
) -> SceneEnv:
    """An environment in which a robot does `task` ("reach", "push" or "lift") in a scene or scene folder.

    With no `target`, a suitable object is chosen. `observations` names what is wanted beyond the robot's own
    state: "rgb_fixed", "depth_wrist", "points", "state" and so on.
    """
    scene, kind = as_scene(scene), task_class(task)
    index = None if target is None else scene.object_index(target)
    if render_mode not in (None, *RENDER_MODES):
        raise unknown_name("render mode", str(render_mode), RENDER_MODES)
    manifest = furnish(scene.folder, scene.manifest)
    assert manifest.robot is not None
    world = World(scene.folder, manifest, manifest.robot)
    with ExitStack() as if_refused:
        if_refused.callback(world.close)
        env = SceneEnv(scene, make_task(kind, world, index), observations, render_mode)
        if_refused.pop_all()
    return env
