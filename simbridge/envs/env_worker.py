"""A worker's share of a vector environment. Nothing that this module imports loads PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from simbridge.envs.observations import visual
from simbridge.envs.simulation import Interface, Observation, Simulation
from simbridge.randomization.ranges import Ranges
from simbridge.rendering.snapshots import Snapshot
from simbridge.tasks.blueprint import Blueprint


@dataclass(frozen=True)
class Reset:
    seed: int | None = None
    options: dict[str, Any] | None = None


# What one environment is to do: begin an episode, take an action, or stay as it is.
Order = Reset | np.ndarray | None


@dataclass(frozen=True)
class Report:
    """An environment after an order. Its images are yet to be drawn from the snapshot."""

    observation: Observation
    snapshot: Snapshot | None
    info: dict[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class Station:
    def __init__(self) -> None:
        self._simulations: list[Simulation] = []
        self._draws = False

    def open(self, blueprint: Blueprint, interface: Interface, ranges: Ranges, count: int) -> None:
        """Hold `count` environments, in place of any from before."""
        self.close()
        drawn = visual(interface.observations)
        felt = replace(
            interface, observations=tuple(name for name in interface.observations if name not in drawn)
        )
        self._draws = bool(drawn)
        self._simulations = [Simulation(blueprint.build(), _blind, felt, ranges) for _ in range(count)]

    def obey(self, orders: Sequence[Order]) -> list[Report]:
        return [self._obey(*pair) for pair in zip(self._simulations, orders, strict=True)]

    def snapshots(self) -> list[Snapshot]:
        return [simulation.snapshot() for simulation in self._simulations]

    def close(self) -> None:
        while self._simulations:
            self._simulations.pop().close()

    def _obey(self, simulation: Simulation, order: Order) -> Report:
        info: dict[str, Any] = {}
        outcome: list[Any] = []
        if order is None:
            observation = simulation.observe(simulation.observations)
        elif isinstance(order, Reset):
            observation, info = simulation.reset(seed=order.seed, options=order.options)
        else:
            observation, *outcome, info = simulation.step(order)
        return Report(observation, simulation.snapshot() if self._draws else None, info, *outcome)


def _blind(names: Sequence[str], snapshot: Snapshot) -> Observation:
    raise RuntimeError("A station draws nothing. Its snapshots are drawn together with the others'.")
