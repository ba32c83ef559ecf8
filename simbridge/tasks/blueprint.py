"""A task apart from its world, to be set up again in any process without another search for grasps."""

import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import cloudpickle

from reconstruct.scene.manifest import Manifest, Robot
from simbridge.physics.world import World
from simbridge.tasks.task import Task


@dataclass(frozen=True)
class Blueprint:
    folder: Path
    manifest_json: str = field(repr=False)
    robot_json: str = field(repr=False)
    pickled_task: bytes = field(repr=False)  # With a gap wherever it refers to its world.

    @classmethod
    def of(cls, task: Task) -> Self:
        world, file = task.world, io.BytesIO()

        class Pickler(cloudpickle.Pickler):  # It copes with a user's task from the main script.
            def persistent_id(self, value: Any) -> str | None:
                return "world" if value is world else None

        Pickler(file).dump(task)
        return cls(
            world.folder, world.manifest.model_dump_json(), world.robot.model_dump_json(), file.getvalue()
        )

    def build(self) -> Task:
        """The task in a new world of its own."""
        manifest = Manifest.model_validate_json(self.manifest_json)
        world = World(self.folder, manifest, Robot.model_validate_json(self.robot_json))

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, gap: Any) -> World:
                return world

        task: Task = Unpickler(io.BytesIO(self.pickled_task)).load()
        return task
