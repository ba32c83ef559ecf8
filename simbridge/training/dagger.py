"""DAgger: the student drives more and more, and a teacher says what it should have done at every step."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from reconstruct.runtime.progress import report_if_slow
from simbridge.envs.simulation import Simulation
from simbridge.policies.learned.network import PolicyNetwork
from simbridge.policies.learned.policy import TrainedPolicy
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.policies.runner import PolicyRunner
from simbridge.randomization.adr import ADR
from simbridge.rollout.episode import SeedPurpose, derive_episode_seed
from simbridge.rollout.pool import EnvSetup, RolloutPool
from simbridge.training.behavior_cloning import BehaviorCloning
from simbridge.training.config import TrainingConfig
from simbridge.training.data import Demonstration, Examples, concatenate_examples, make_examples

# The share of the time in which the teacher drives, in each round. Turns last a third of a second.
TEACHER_SHARES = (1.0, 0.7, 0.5, 0.3, 0.15, 0.0, 0.0, 0.0)
TURN_DURATION_S = 0.33
LAST_ROUND_SHARE = 0.75  # The share of the steps after which it is played. The rest go to learning from it.


class DAgger:
    keeps_best = False

    def __init__(
        self,
        plan: TrainingConfig,
        spec: TrainedPolicySpec,
        cloning: BehaviorCloning,
        env_setup: EnvSetup,
        pool: RolloutPool,
        widening: ADR | None,
    ) -> None:
        self._plan, self._spec, self._cloning = plan, spec, cloning
        self._env_setup, self._pool, self._widening = env_setup, pool, widening
        self._due = (
            np.linspace(0, LAST_ROUND_SHARE * plan.step_count, len(TEACHER_SHARES)).astype(int).tolist()
        )
        self._rounds = 0
        self._examples: Examples = {}
        self.step = 0

    def advance(self, until: int) -> dict[str, float]:
        figures: dict[str, float] = {}
        while self._rounds < len(self._due) and self._due[self._rounds] < until:
            figures |= self._cloning.advance(self._due[self._rounds]) | self._collect_round()
        figures |= self._cloning.advance(until)
        self.step = self._cloning.step
        return figures

    def network(self) -> PolicyNetwork:
        return self._cloning.network()

    def state(self) -> dict[str, Any]:
        return {"cloning": self._cloning.state(), "rounds": self._rounds, "examples": self._examples}

    def restore(self, state: dict[str, Any]) -> None:
        self._cloning.restore(state["cloning"])
        self.step, self._rounds, self._examples = self._cloning.step, state["rounds"], state["examples"]
        self._cloning.pools = [(self._examples, 1.0)]

    def _collect_round(self) -> dict[str, float]:
        total = max(self._plan.episode_count, len(TEACHER_SHARES))
        numbers = np.array_split(np.arange(total), len(TEACHER_SHARES))[self._rounds].tolist()
        seeds = [derive_episode_seed(self._plan.seed, number, SeedPurpose.TRAINING) for number in numbers]
        share = TEACHER_SHARES[self._rounds]
        trials = [self._widening.sample_ranges(seed) if self._widening else ({}, []) for seed in seeds]
        # As arrays, because a CUDA tensor would start CUDA in every worker, on a device that it may not see.
        weights = {name: tensor.numpy(force=True) for name, tensor in self.network().state_dict().items()}
        jobs = [
            partial(_run_labeled_rollout, self._spec, weights, share, seed, conditions)
            for seed, (conditions, _) in zip(seeds, trials, strict=True)
        ]
        with report_if_slow(f"Playing round {self._rounds + 1} of {len(TEACHER_SHARES)}") as activity:
            lessons = list(activity.count(self._pool.run_in_order(self._env_setup, jobs), len(jobs)))
        self._examples = concatenate_examples(
            [*filter(None, [self._examples]), *(examples for examples, _ in lessons)]
        )
        self._cloning.pools = [(self._examples, 1.0)]
        if not self._rounds:
            self._cloning.fit_scales(self._examples)
        self._rounds += 1
        if share:
            return {}
        for (_, edges), (_, success) in zip(trials, lessons, strict=True):
            if self._widening:
                self._widening.record_outcome(edges, success)
        return {"training_success": float(np.mean([success for _, success in lessons]))}


def _build_student(spec: TrainedPolicySpec, weights: Mapping[str, np.ndarray]) -> TrainedPolicy:
    """Build the student on the CPU."""
    with torch.random.fork_rng([]):  # In the training process, its random numbers must stay as they are.
        network = PolicyNetwork(spec)
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return TrainedPolicy(spec, network)


def _run_labeled_rollout(
    spec: TrainedPolicySpec,
    weights: Mapping[str, np.ndarray],
    teacher_share: float,
    seed: int,
    conditions: Mapping[str, Any],
    teacher: PolicyRunner,
    env: Simulation,
) -> tuple[Examples, bool]:
    student = _build_student(spec, weights)
    env.set_interface(replace(teacher.interface, observations=(), image_size=spec.image_size))
    env.reset(seed=seed, options={"conditions": conditions})
    ask, rng, seen, labels = teacher.start_episode(env, seed), np.random.default_rng([seed, 3]), [], []
    while True:
        teacher_drives = rng.random() < teacher_share
        for _ in range(env.world.control.count_steps(TURN_DURATION_S)):
            seen.append(env.observe(spec.inputs))
            labels.append(ask()[0].clip(env.actions.low, env.actions.high))
            _, terminated, truncated, info = env.advance(
                labels[-1] if teacher_drives else student(seen[-1])[0]
            )
            if terminated or truncated:
                stacked = {name: np.array([each[name] for each in seen]) for name in spec.inputs}
                return make_examples(spec, Demonstration(stacked, np.array(labels))), info["is_success"]
