"""A task apart from its world, to be set up again in any process without another search for grasps."""

import io
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from types import CellType, FunctionType
from typing import Any, Self

import cloudpickle

from reconstruct.core.errors import InputError
from reconstruct.scene.manifest import Manifest, Robot
from simbridge.sim.world import World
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
        try:
            _TaskPickler(file, world).dump(task)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"The task {task.name!r} uses an object that cannot be copied ({error}). "
                "Define the class at the top of a module that your script imports."
            ) from error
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


class _TaskPickler(cloudpickle.Pickler):
    """Leaves out the world. Unlike `pickle`, it copes with a user's task from a script or a function."""

    def __init__(self, file: io.BytesIO, world: World) -> None:
        super().__init__(file)
        self._world = world
        self._cells: dict[int, CellType] = {}

    def persistent_id(self, value: Any) -> str | None:
        return "world" if value is self._world else None

    def reducer_override(self, value: Any) -> Any:
        """Keep a closure's variable shared among its functions. cloudpickle would give each its own."""
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, FunctionType) or not value.__closure__:
            return reduced
        make_function, (*arguments, _), *rest = reduced  # The last argument is a tuple of empty cells.
        cells = tuple(self._cells.setdefault(id(cell), CellType()) for cell in value.__closure__)
        return make_function, (*arguments, cells), *rest
