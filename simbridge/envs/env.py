"""A task in a scene, as a Gymnasium environment."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError, unknown_name
from simbridge.envs.config import EnvConfig, Interface
from simbridge.envs.observations import names_in
from simbridge.envs.simulation import Simulation
from simbridge.placement import furnish
from simbridge.randomization.overrides import Randomize, ranges_for
from simbridge.randomization.ranges import Ranges
from simbridge.rendering.camera_rig import ImageSize, resized
from simbridge.rendering.images import to_numpy
from simbridge.rendering.snapshots import Snapshot
from simbridge.robots.control_modes import CONTROL_RATE, Control
from simbridge.scene import Scene, SceneLike, as_scene
from simbridge.sim.world import World
from simbridge.tasks.catalog import NoTask, TaskLike, task_class
from simbridge.tasks.setup import set_up_task
from simbridge.tasks.task import check_horizon

RENDER_MODES = ["rgb_array"]
RENDER_SIZE = 480


class SceneEnv(Simulation):
    """`docs/simulation.md` describes the observations, the actions and the tasks."""

    metadata = {"render_modes": RENDER_MODES, "render_fps": CONTROL_RATE}  # noqa: RUF012

    def __init__(self, config: EnvConfig, scene: Scene | None = None, render_mode: str | None = None) -> None:
        super().__init__(config, scene)
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": config.interface.control.rate}

    def render(self) -> Any:
        """What the first camera sees, enlarged: a uint8 image, or None without a render mode."""
        return None if self.render_mode is None else self.frames([self.snapshot()])[0]

    def frames(self, snapshots: Sequence[Snapshot]) -> np.ndarray:
        """What `render` shows, for each of a batch of moments."""
        return to_numpy(self.rig.draw(resized(self.world.manifest.cameras[0], RENDER_SIZE), snapshots).rgb)


def make_env(
    scene: SceneLike,
    task: TaskLike | None = None,
    target: str | None = None,
    *,
    destination: str | None = None,
    horizon: float | None = None,
    observations: Iterable[str] = (),
    action_space: str = "tool_delta",
    control_rate: float = CONTROL_RATE,
    image_size: ImageSize | None = None,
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
    if task is None and (target is not None or destination is not None):
        raise InputError("A target or a destination needs a task. Give one, or leave them out.")
    kind = NoTask if task is None else task_class(task)
    horizon = float(kind.seconds) if horizon is None else check_horizon("horizon", horizon)
    interface = Interface(names_in(observations), Control(action_space, control_rate), image_size)
    scene = as_scene(scene)
    index = None if target is None else scene.object_index(target)
    if not isinstance(destination, str | None):
        raise InputError(f"destination is {destination!r:.60}. Give an object's name, or a region as 'X,Y'.")
    if render_mode not in (None, *RENDER_MODES):
        raise unknown_name("render mode", str(render_mode), RENDER_MODES)
    manifest = furnish(scene.folder, scene.manifest)
    ranges_for(Ranges.of(manifest), randomize)  # A bad range is refused before the slow search for grasps.
    with closing(World(scene.folder, manifest)) as world:
        setup = set_up_task(kind, world, index, destination)
        manifest = world.manifest  # The task may have limited a mass.
    ranges = ranges_for(Ranges.of(manifest), randomize)
    config = EnvConfig(
        scene.folder, manifest.model_dump_json(), setup, horizon, ranges, interface, scene.device.type
    )
    return SceneEnv(config, scene, render_mode)


make_env.metadata = SceneEnv.metadata  # type: ignore[attr-defined]  # `gymnasium.make` looks for render modes here.
