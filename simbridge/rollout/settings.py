"""Where the episodes of an evaluation take place."""

from dataclasses import dataclass, field, replace
from hashlib import sha256
from importlib.metadata import version
from typing import Any, Self

from reconstruct.runtime.hashing import digest_of, file_digest
from reconstruct.scene.reader import files_of
from simbridge.envs.config import EnvConfig, Interface
from simbridge.envs.env import SceneEnv
from simbridge.policies.fingerprints import stamp_of
from simbridge.policies.protocol import Stamp
from simbridge.randomization.ranges import Ranges
from simbridge.tasks.catalog import TASKS


@dataclass(frozen=True)
class Setting:
    """All that it takes to make the same environment again. It holds no splats, so many can be kept."""

    config: EnvConfig = field(repr=False)
    task: str
    task_version: int
    target: str | None
    destination: str | None
    ranges: Ranges = field(repr=False)
    task_fingerprint: Stamp = field(repr=False)
    horizon: float

    @classmethod
    def from_env(cls, env: SceneEnv) -> Self:
        task = env.task
        return cls(
            replace(env.config, interface=Interface()),
            task.name,
            task.version,
            env.target,
            env.destination,
            env.ranges,
            stamp_of(None if task in TASKS.values() else task),
            env.horizon,
        )

    def describe(self) -> dict[str, Any]:
        """As JSON, for what is made in it. The digest changes with anything in the scene's manifest."""
        return {
            "scene_digest": sha256(self.config.manifest_json.encode()).hexdigest()[:16],
            "task": self.task,
            "task_version": self.task_version,
            "horizon": self.horizon,
            "target": self.target,
            "destination": self.destination,
            "ranges": {key: list(ends) for key, ends in self.ranges.get_varied().items()},
        }

    def compute_digest(self) -> str:
        """Changes with what is `described`, the scene's files, a user's task's file, and our version."""
        folder, manifest = self.config.folder, self.config.manifest
        files = [file_digest(folder / name) for name in files_of(folder, manifest)]
        return digest_of([self.describe(), files, self.task_fingerprint.digest, version("simbridge")])

    def open(self) -> SceneEnv:
        return SceneEnv(self.config)
