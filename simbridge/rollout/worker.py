"""The rollout worker. It loads PyTorch only when a policy needs it or a camera is rendered."""

import logging
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from reconstruct.core.errors import InputError
from simbridge.envs.config import EnvConfig
from simbridge.envs.simulation import Simulation
from simbridge.parallel.file_transfer import FileBundle
from simbridge.policies.guard import InfrastructureError
from simbridge.policies.names import PolicyLike
from simbridge.policies.runner import PolicyRunner
from simbridge.robots.control_modes import ControlMode

PICKLING_ADVICE = "Put it in a module and give it as 'module:function', or use one worker."

R = TypeVar("R")

# Runs one episode and returns its record, as `run_rollout` does for an evaluation.
Rollout = Callable[[PolicyRunner, Simulation], R]


class PackedPolicy(NamedTuple):
    """A policy in the form in which it is sent to a worker."""

    pickled: bytes
    default_control: ControlMode
    loaded_files: str  # The digest of its files when the run began.
    bundle: FileBundle | None  # If there is one, the policy is a path inside it.


class RolloutWorker:
    """Keeps one environment and its policies between episodes. A policy is loaded when it is first needed.

    Args:
        runners: The policies that are already loaded, for a worker in the calling process.
    """

    def __init__(self, runners: Mapping[str, PolicyRunner] | None = None) -> None:
        self._runners = dict(runners or {})
        self._packed: Mapping[str, PackedPolicy] = {}
        self._env: Simulation | None = None

    def receive_policies(self, policies: Mapping[str, PackedPolicy], code: Sequence[FileBundle]) -> None:
        """Store the policies, and put the user's `code` on the import path."""
        self._packed = policies
        sys.path[:0] = [str(bundle.locate()) for bundle in code]
        logging.getLogger("simbridge").setLevel(logging.ERROR)  # The parent has already logged any warnings.

    def open_env(self, config: EnvConfig, scene: FileBundle) -> None:
        """Replace the current environment."""
        self.close()
        self._env = Simulation(replace(config, folder=scene.locate()))

    def run(self, policy: str, rollout: Rollout[R]) -> R | InfrastructureError:
        """Run one episode. Return an `InfrastructureError` if the policy cannot be loaded here."""
        assert self._env is not None, "open_env comes first."
        if policy not in self._runners:
            packed = self._packed[policy]
            source = _unpack_policy(policy, packed)
            try:
                runner = PolicyRunner(policy, source, packed.default_control)
            except InputError as error:
                return InfrastructureError("not_loaded", str(error))
            if runner.loaded_files != packed.loaded_files:
                runner.close()
                return InfrastructureError("not_loaded", f"The files of {policy!r} changed during the run.")
            self._runners[policy] = runner
        return rollout(self._runners[policy], self._env)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None


def _unpack_policy(name: str, packed: PackedPolicy) -> PolicyLike:
    try:
        policy: PolicyLike = pickle.loads(packed.pickled)
    except (AttributeError, ImportError) as error:  # It was defined in a notebook, for example.
        raise InputError(
            f"Policy {name!r} cannot be found by a worker: {error}. {PICKLING_ADVICE}"
        ) from error
    return policy if packed.bundle is None else f"{packed.bundle.locate()}/{policy}"
