"""Drive an environment with a policy: give it what it has declared, and check what it returns."""

from collections.abc import Iterator

import numpy as np

from reconstruct.errors import InputError, unknown_name
from simbridge.arguments import finite_array
from simbridge.physics.actions import ACTION_SIZE, ACTION_SPACE
from simbridge.policies.loading import PolicyLike, load_policy
from simbridge.policies.scripted import Policy, ScriptedExpert
from simbridge.simulation import Simulation


class Driver:
    def __init__(self, name: str, source: PolicyLike) -> None:
        self.name = name
        self._policy = load_policy(source)
        space = getattr(self._policy, "action_space", ACTION_SPACE)
        if isinstance(space, str) and space != ACTION_SPACE:
            raise InputError(f"Policy {name!r}: {unknown_name('action space', space, [ACTION_SPACE])}")

    def observations(self, env: Simulation) -> tuple[str, ...]:
        """The keys that the policy is given. Refuses one that `env` does not have."""
        try:
            return env.observer.checked(getattr(self._policy, "observations", ()))
        except InputError as error:
            raise InputError(f"Policy {self.name!r}: {error}") from error

    def actions(self, env: Simulation, seed: int) -> Iterator[np.ndarray]:
        """The actions for the episode that `env` has just begun. Step `env` with each before the next.

        A chunk is played to its end, and nothing is observed or drawn meanwhile.
        """
        names = self.observations(env)
        policy = self._begin(env, seed)
        while True:
            observation = env.observe(names)
            try:
                chosen = policy(observation)
            except KeyError as error:
                undeclared = [name for name in env.observer.spaces if name not in names]
                if error.args and error.args[0] in undeclared:
                    raise InputError(
                        f"Policy {self.name!r} reads the observation {error}, which it has not declared. "
                        f"Give it the attribute observations = [{error}]."
                    ) from error
                raise
            yield from self._chunk(chosen)

    def _begin(self, env: Simulation, seed: int) -> Policy:
        if isinstance(self._policy, ScriptedExpert):
            return self._policy.impair(env.expert(), seed)
        if hasattr(self._policy, "reset"):
            self._policy.reset(seed, env.task.instruction)
        return self._policy

    def _chunk(self, chosen: object) -> np.ndarray:
        actions = finite_array(f"The action of policy {self.name!r}", chosen)
        if actions.ndim not in (1, 2) or actions.shape[-1] != ACTION_SIZE or actions.size == 0:
            raise InputError(
                f"The action of policy {self.name!r} has shape {actions.shape}. "
                f"Return {ACTION_SIZE} values in [-1, 1], or a chunk of shape (horizon, {ACTION_SIZE})."
            )
        return np.atleast_2d(actions)
