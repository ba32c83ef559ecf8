"""A task in a scene, as a Gymnasium environment."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError, unknown_name
from simbridge.envs.observations import names_in
from simbridge.envs.simulation import Interface, Simulation
from simbridge.placement import furnish
from simbridge.randomization.overrides import Randomize, ranges_for
from simbridge.randomization.ranges import Ranges
from simbridge.rendering.camera_rig import resized
from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.images import to_numpy
from simbridge.rendering.snapshots import Snapshot
from simbridge.robots.control_modes import CONTROL_RATE, Control
from simbridge.scene import Scene, SceneLike, as_scene
from simbridge.sim.world import World
from simbridge.tasks.catalog import TaskLike, make_task, task_class
from simbridge.tasks.task import Task, check_horizon

RENDER_MODES = ["rgb_array"]
RENDER_SIZE = 480


class SceneEnv(Simulation):
    """`docs/simulation.md` describes the observations, the actions and the tasks."""

    metadata = {"render_modes": RENDER_MODES, "render_fps": CONTROL_RATE}  # noqa: RUF012

    def __init__(
        self, scene: Scene, task: Task, interface: Interface, ranges: Ranges, render_mode: str | None = None
    ) -> None:
        self.device, self.render_mode = scene.device, render_mode
        self.metadata = self.metadata | {"render_fps": interface.control.rate}
        self.rig = rig = CameraRig(scene.splats, task.world, task.marker())
        super().__init__(
            task, lambda names, snapshot: rig.observe_each(names, [snapshot])[0], interface, ranges
        )

    def render(self) -> Any:
        """What the first camera sees, enlarged: a uint8 image, or None without a render mode."""
        return None if self.render_mode is None else self.frames([self.snapshot()])[0]

    def frames(self, snapshots: Sequence[Snapshot]) -> np.ndarray:
        """What `render` shows, for each of a batch of moments."""
        return to_numpy(self.rig.draw(resized(self.world.manifest.cameras[0], RENDER_SIZE), snapshots).rgb)


def make_env(
    scene: SceneLike,
    task: TaskLike,
    target: str | None = None,
    *,
    destination: str | None = None,
    horizon: float | None = None,
    observations: Iterable[str] = (),
    action_space: str = "tool_delta",
    control_rate: float = CONTROL_RATE,
    image_size: int | None = None,
    randomize: Randomize = False,
    render_mode: str | None = None,
) -> SceneEnv:
    """An environment in which a robot does `task` in a scene or scene folder.

    The task is "reach", "push", "lift", "pick_place", "stack", or a subclass of `simbridge.Task`. With no
    `target` or `destination`, a suitable one is chosen. `observations` names what is wanted beyond the
    robot's own state: "rgb_fixed", "depth_wrist", "points", "state" and so on. `randomize` is True for the
    scene's own ranges, or a TOML file or a dict that overrides them. `horizon` is an episode's time limit in
    simulated seconds, by default the task's own.
    """
    kind = task_class(task)
    horizon = kind.seconds if horizon is None else check_horizon("horizon", horizon)
    interface = Interface(names_in(observations), Control(action_space, control_rate), image_size)
    scene = as_scene(scene)
    index = None if target is None else scene.object_index(target)
    if not isinstance(destination, str | None):
        raise InputError(f"destination is {destination!r:.60}. Give an object's name, or a region as 'X,Y'.")
    if render_mode not in (None, *RENDER_MODES):
        raise unknown_name("render mode", str(render_mode), RENDER_MODES)
    manifest = furnish(scene.folder, scene.manifest)
    assert manifest.robot is not None
    ranges_for(Ranges.of(manifest), randomize)  # A bad range is refused before the slow search for grasps.
    world = World(scene.folder, manifest, manifest.robot)
    with ExitStack() as if_refused:
        if_refused.callback(world.close)
        made = make_task(kind, world, index, destination)
        made.horizon = horizon
        ranges = ranges_for(Ranges.of(world.manifest), randomize)  # The task may have limited a mass.
        env = SceneEnv(scene, made, interface, ranges, render_mode)
        if_refused.pop_all()
    return env


make_env.metadata = SceneEnv.metadata  # type: ignore[attr-defined]  # `gymnasium.make` looks for render modes here.
