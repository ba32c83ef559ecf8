"""The worker that runs the physics of some of a vector environment's copies, without loading PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from simbridge.envs.config import EnvConfig
from simbridge.envs.observations import select_visual_names
from simbridge.envs.simulation import Observation, Simulation
from simbridge.rendering.snapshots import Snapshot


@dataclass(frozen=True)
class ResetCommand:
    seed: int | None = None
    options: dict[str, Any] | None = None


# A command resets an environment, gives it an action, or with None leaves it unchanged.
EnvCommand = ResetCommand | np.ndarray | None


@dataclass(frozen=True)
class StepResult:
    """An environment's state after a command. The parent process renders its images from the snapshot."""

    observation: Observation
    snapshot: Snapshot | None
    info: dict[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class EnvWorker:
    """Runs the physics of several environments, and renders nothing."""

    def __init__(self) -> None:
        self._simulations: list[Simulation] = []
        self._needs_snapshots = False

    def open(self, config: EnvConfig, count: int) -> None:
        """Build `count` environments, in place of any from before."""
        self.close()
        rendered = select_visual_names(config.interface.observations)
        others = tuple(name for name in config.interface.observations if name not in rendered)
        config = replace(config, interface=replace(config.interface, observations=others))
        self._needs_snapshots = bool(rendered)
        self._simulations = [Simulation(config) for _ in range(count)]

    def step(self, commands: Sequence[EnvCommand]) -> list[StepResult]:
        """Run one command in each environment."""
        return [self._run(*pair) for pair in zip(self._simulations, commands, strict=True)]

    def snapshots(self) -> list[Snapshot]:
        return [simulation.snapshot() for simulation in self._simulations]

    def close(self) -> None:
        while self._simulations:
            self._simulations.pop().close()

    def _run(self, simulation: Simulation, command: EnvCommand) -> StepResult:
        info: dict[str, Any] = {}
        outcome: list[Any] = []
        if command is None:
            observation = simulation.observe(simulation.observations)
        elif isinstance(command, ResetCommand):
            observation, info = simulation.reset(seed=command.seed, options=command.options)
        else:
            observation, *outcome, info = simulation.step(command)
        snapshot = simulation.snapshot() if self._needs_snapshots else None
        return StepResult(observation, snapshot, info, *outcome)
