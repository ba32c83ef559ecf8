"""Start reinforcement learning from demonstrations.

The actor first clones them, and is then held near them ever more loosely. SAC's critics also get them as part
of every batch. The critics learn for a while before the actor listens to them.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from reconstruct.runtime.progress import track
from simbridge.policies.learned.outputs import encode_actions
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.training.examples import Demonstration
from simbridge.training.reinforcement import RETURN_STEPS, SB3Learner
from simbridge.training.sb3_env import REWARD_SCALE

CLONING_BATCH_SIZE = 256
CLONING_STEPS, CLONING_LEARNING_RATE = 3000, 3e-3
FINE_TUNING_LEARNING_RATE = 1e-4  # At the critics' rate, the actor would shake off what it has cloned.
CRITIC_WARMUP_SHARE = 0.15  # A share of the steps.
INITIAL_CLONING_WEIGHT, FINAL_CLONING_WEIGHT = 30.0, 3.0  # The weight of the cloning loss.
# The hold falls over the run, or over this many steps if the run is shorter. Young critics' slopes are mostly
# error, and an actor that is let go on them loses all that it has cloned.
MIN_CLONING_DECAY_STEPS = 10_000
DEMONSTRATION_BATCH_SHARE = 0.25


def add_demonstrations(
    learner: SB3Learner, spec: TrainedPolicySpec, episodes: Iterable[Demonstration], steps: int, clone: bool
) -> None:
    model = learner.model
    columns = zip(*(_make_transitions(learner, spec, episode) for episode in episodes), strict=True)
    shown = [torch.tensor(np.concatenate(rows), dtype=torch.float32, device=model.device) for rows in columns]
    actor = [*learner.trunk.parameters(), *learner.head.parameters()]

    def cloning_loss() -> torch.Tensor:
        rows = torch.randint(len(shown[0]), (CLONING_BATCH_SIZE,))
        return (
            (learner.predict_mean(shown[0][rows]) - 0.98 * shown[1][rows]).abs().mean()
        )  # tanh never gets to 1.

    optimizer = torch.optim.Adam(actor, fused=True)
    for step in track(range(CLONING_STEPS), "Cloning the demonstrations") if clone else ():
        optimizer.param_groups[0]["lr"] = CLONING_LEARNING_RATE * (1 - step / CLONING_STEPS)
        optimizer.zero_grad()
        cloning_loss().backward()
        optimizer.step()

    def hold(*_: Any) -> None:
        learner.optimizer.param_groups[0]["lr"] = FINE_TUNING_LEARNING_RATE
        share = model.num_timesteps / max(steps, 1)
        for parameter in actor if share < CRITIC_WARMUP_SHARE else []:
            parameter.grad = None
        if share >= CRITIC_WARMUP_SHARE:
            span = 0, max(steps, MIN_CLONING_DECAY_STEPS)
            with torch.enable_grad():
                (
                    np.interp(model.num_timesteps, span, (INITIAL_CLONING_WEIGHT, FINAL_CLONING_WEIGHT))
                    * cloning_loss()
                ).backward()

    learner.optimizer.register_step_pre_hook(hold)
    if isinstance(model, SAC):
        buffer: Any = model.replay_buffer
        own_sample = buffer.sample

        def sample(size: int, env: Any = None) -> ReplayBufferSamples:
            rows = torch.randint(len(shown[0]), (round(DEMONSTRATION_BATCH_SHARE * size),))
            pairs = zip(own_sample(size - len(rows), env), shown, strict=True)
            return ReplayBufferSamples(*(torch.cat([own, column[rows]]) for own, column in pairs))

        buffer.sample = sample


def _make_transitions(
    learner: SB3Learner, spec: TrainedPolicySpec, episode: Demonstration
) -> tuple[np.ndarray, ...]:
    """The fields of `ReplayBufferSamples`. A failure's last step is left out: its sequel is unknown."""
    assert episode.rewards is not None
    vectors, gamma = learner.env.encode_observations(episode.observations), learner.model.gamma
    choices = learner.env.encode_moves(
        encode_actions(spec, episode.observations, episode.actions[:, None])[:, 0]
    )
    count = len(choices) - (not episode.success)
    first = np.arange(count)
    last = (first + RETURN_STEPS).clip(max=count)
    returns = [episode.rewards[a:b] @ gamma ** np.arange(b - a) for a, b in zip(first, last, strict=True)]
    ends = [last == len(choices), REWARD_SCALE * np.array(returns), gamma ** (last - first)]
    return (
        vectors[first],
        choices[first],
        vectors[last.clip(max=len(choices) - 1)],
        *(each[:, None] for each in ends),
    )
