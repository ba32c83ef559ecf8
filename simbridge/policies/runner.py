"""Drive an environment with a policy: give it what it has declared, and check what it returns."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from os import PathLike

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.envs.observations import names_in
from simbridge.envs.simulation import Interface, Simulation
from simbridge.policies.fingerprints import Stamp, stamp_of
from simbridge.policies.guard import ErrorKind
from simbridge.policies.loading import PolicyLike, name_of, resolve_policy
from simbridge.policies.options import Declared
from simbridge.policies.scripted import Policy, RandomPolicy, ScriptedExpert
from simbridge.robots.control_modes import Control

USUAL = Control()

# Surrounds all that is the policy's own doing, and is told what kind of error it would be.
Guarding = Callable[[ErrorKind], AbstractContextManager[object]]


class PolicyRunner:
    def __init__(self, name: str, source: PolicyLike, usual: Control = USUAL) -> None:
        """`usual` is for a policy that declares no action space or rate of its own."""
        self.name = name
        self._policy = resolve_policy(source)
        self._source = source
        if isinstance(source, str | PathLike):
            self.stamp = stamp_of(source)  # Now, while its files are those that were loaded.
        declared = partial(getattr, self._policy)
        try:
            # Other libraries' policies hold a Gymnasium space under this name.
            space = space if isinstance(space := declared("action_space", None), str) else usual.space
            control = Control(space, declared("control_rate", usual.rate))
            self.interface = Interface(
                names_in(declared("observations", ())), control, declared("image_size", None)
            )
        except InputError as error:
            raise InputError(f"Policy {name!r}: {error}") from error

    @cached_property
    def stamp(self) -> Stamp:
        """What is known of the policy's version. For an object it is made late, as it reads every tensor."""
        return stamp_of(self._source)

    def check(self, env: Simulation) -> None:
        """Refuses an observation that `env` does not have."""
        try:
            env.observer.checked(self.interface.observations)
        except InputError as error:
            raise InputError(f"Policy {self.name!r}: {error}") from error

    def actions(self, env: Simulation, seed: int, guard: Guarding = nullcontext) -> Iterator[np.ndarray]:
        """The actions for the episode that `env` has just begun. Step `env` with each before the next.

        A chunk is played to its end, and nothing is observed or drawn meanwhile.
        """
        ask = self.begin(env, seed, guard)
        while True:
            yield from ask()

    def begin(self, env: Simulation, seed: int, guard: Guarding = nullcontext) -> Callable[[], np.ndarray]:
        """Each call of the result gives the policy's chunk for that moment of the episode."""
        self.check(env)
        names = env.observer.checked(self.interface.observations)
        # Waiting for a server to accept a connection is not the policy's time, and has limits of its own.
        with nullcontext() if isinstance(self._policy, Declared) else guard("raised"):
            policy = self._started(env, seed)

        def ask() -> np.ndarray:
            observation = env.observe(names)
            with guard("raised"):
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
            with guard("bad_action"):
                return env.checked(f"The action of policy {self.name!r}", chosen)

        return ask

    def close(self) -> None:
        if isinstance(self._policy, Declared):  # A user's own object is theirs to close.
            self._policy.close()

    def let_go(self) -> None:
        """Keep only what the policy declares. It may hold much memory, or a port that a worker needs."""
        self.close()
        self._policy = RandomPolicy()

    def _started(self, env: Simulation, seed: int) -> Policy:
        if isinstance(self._policy, ScriptedExpert):
            return env.translated(self._policy.impair(env.task.expert(env.start), seed))
        if isinstance(self._policy, RandomPolicy):
            return self._policy.within(env.actions.low, env.actions.high, seed)
        if hasattr(self._policy, "reset"):
            self._policy.reset(seed, env.task.instruction)
        return self._policy


def shared_control(source: PolicyLike, space: str | None, rate: float | None) -> Control:
    """For recording a policy or learning from it. What it declares cannot be overruled."""
    asked = Control(space or USUAL.space, USUAL.rate if rate is None else rate)
    own = PolicyRunner(name_of(source), source, asked).interface.control
    if space not in (None, own.space) or rate not in (None, own.rate):
        raise InputError(
            f"The policy {name_of(source)} acts in {own.space} at {own.rate:g} Hz. "
            "Leave out --action-space and --control-rate."
        )
    return own
