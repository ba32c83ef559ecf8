"""Where the episodes of an evaluation take place."""

from dataclasses import dataclass, field
from typing import Self

from simbridge.environment import SceneEnv
from simbridge.scene import load_scene
from simbridge.tasks.blueprint import Blueprint


@dataclass(frozen=True)
class Setting:
    """All that it takes to make the same environment again. It holds no splats, so many can be kept."""

    blueprint: Blueprint = field(repr=False)
    device: str
    task: str
    task_version: int
    target: str | None

    @classmethod
    def of(cls, env: SceneEnv) -> Self:
        return cls(Blueprint.of(env.task), env.device.type, env.task.name, env.task.version, env.target)

    def open(self) -> SceneEnv:
        return SceneEnv(load_scene(self.blueprint.folder, self.device), self.blueprint.build())
