"""Start reinforcement learning from demonstrations.

The actor first clones them, and is then held near them ever more loosely. SAC's critics also get them as part
of every batch. The critics learn for a while before the actor listens to them.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from reconstruct.runtime.progress import track
from simbridge.envs.vector_env import SceneVectorEnv
from simbridge.policies.learned.features import (
    VECTOR_KEY,
    Arrays,
    decode_actions,
    encode_actions,
    encode_observations,
)
from simbridge.policies.learned.network import PolicyNetwork
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.randomization.adr import ADR, Boundary
from simbridge.rollout.episode import SeedPurpose, derive_episode_seed
from simbridge.training.config import TrainingConfig
from simbridge.training.data import Demonstration

REWARD_SCALE = 10.0  # So that a step's reward stands out from the critics' first errors.


class SB3VecEnv(VecEnv):
    """Moves whose scale in `network` is 0 are not the learner's to choose."""

    def __init__(
        self,
        envs: SceneVectorEnv,
        spec: TrainedPolicySpec,
        network: PolicyNetwork,
        seed: int,
        widening: ADR | None,
    ) -> None:
        self._envs, self._spec, self._network = envs, spec, network
        self._seed, self._widening = seed, widening
        self.learned_indices = np.flatnonzero(network.move_scale.numpy())
        self.episodes = 0
        self._seen: Arrays = {}
        self.outcomes: list[bool] = []
        self._edges: list[list[Boundary]] = [[]] * envs.num_envs
        vectors = Box(-np.inf, np.inf, network.vector_mean.shape, np.float32)
        super().__init__(envs.num_envs, vectors, Box(-1, 1, self.learned_indices.shape, np.float32))

    def encode_observations(self, seen: Arrays) -> np.ndarray:
        return encode_observations(self._spec, seen)[VECTOR_KEY] - self._network.vector_mean.numpy()

    def encode_moves(self, moves: np.ndarray) -> np.ndarray:
        """The learner's actions that come nearest to (N, values) moves."""
        mean, scale = (
            self._network.move_mean.numpy()[self.learned_indices],
            self._network.move_scale.numpy()[self.learned_indices],
        )
        return ((moves[:, self.learned_indices] - mean) / scale).clip(-1, 1)

    def reset(self) -> np.ndarray:
        return self._reset_envs(np.ones(self.num_envs, bool))

    def step_async(self, actions: np.ndarray) -> None:
        moves = np.tile(self._network.move_mean.numpy(), (self.num_envs, 1))
        moves[:, self.learned_indices] += actions * self._network.move_scale.numpy()[self.learned_indices]
        self._actions = decode_actions(self._spec, self._seen, moves[:, None])

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        self._seen, rewards, terminated, truncated, info = self._envs.step(self._actions)
        vectors, ended = self.encode_observations(self._seen), terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for index in np.flatnonzero(ended):
            infos[index] = {
                "terminal_observation": vectors[index],
                "TimeLimit.truncated": bool(truncated[index]),
            }
            self.outcomes.append(bool(info["is_success"][index]))
            if self._widening:
                self._widening.record_outcome(self._edges[index], self.outcomes[-1])
        vectors = self._reset_envs(ended) if ended.any() else vectors
        return vectors, (REWARD_SCALE * rewards).astype(np.float32), ended, infos

    def close(self) -> None:
        self._envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise NotImplementedError("The environments are in other processes.")

    def env_method(self, method_name: str, *arguments: Any, indices: Any = None, **options: Any) -> list[Any]:
        raise NotImplementedError("The environments are in other processes.")

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _reset_envs(self, which: np.ndarray) -> np.ndarray:
        seeds: list[int | None] = [None] * self.num_envs
        conditions: list[dict[str, Any]] = [{} for _ in seeds]
        for index in np.flatnonzero(which):
            seeds[index] = seed = derive_episode_seed(self._seed, self.episodes, SeedPurpose.TRAINING)
            self.episodes += 1
            if self._widening:
                conditions[index], self._edges[index] = self._widening.sample_ranges(seed)
        self._seen, _ = self._envs.reset(seed=seeds, options={"reset_mask": which, "conditions": conditions})
        return self.encode_observations(self._seen)


ENV_COUNTS = {"ppo": 8, "sac": 4}
DISCOUNT_HORIZON_SHARE = 0.5  # The discount's horizon, as a share of the task's.
RETURN_STEPS = 3
# SAC from scratch follows the shaped reward, a step at a time. With the values above it had pushed 5% of
# objects home after 8,000 steps, and with these 50% after 5,000.
SHORT_DISCOUNT_HORIZON_SHARE = 0.1
SAC_LEARNING_RATE = 1e-3
# From scratch, that falls to this share over the second half of a run, so that the last policy is steady.
FINAL_LEARNING_RATE_SHARE = 0.1
UPDATES_PER_STEP = 2  # A step of physics in contact costs several updates.
BUFFER_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
BUFFER_SIZE = 300_000


class SB3Learner:
    keeps_best = True

    def __init__(
        self,
        plan: TrainingConfig,
        spec: TrainedPolicySpec,
        network: PolicyNetwork,
        env: SB3VecEnv,
        horizon: int,
        device: torch.device,
    ) -> None:
        self._network, self.env, self._seed, self.step = network, env, plan.seed, 0
        guided = bool(plan.data or plan.episodes)
        lookahead = DISCOUNT_HORIZON_SHARE if guided or plan.method == "ppo" else SHORT_DISCOUNT_HORIZON_SHARE
        shared: dict[str, Any] = {
            "gamma": 1 - 1 / max(lookahead * horizon, 5),
            "seed": plan.seed,
            "device": device,
        }
        layout: dict[str, Any] = {"net_arch": spec.widths, "activation_fn": nn.ReLU}
        layout["optimizer_kwargs"] = {"fused": True}
        self.model: Any
        if plan.method == "ppo":
            self._use_ppo(layout, shared, guided)
        else:
            self._use_sac(layout, shared, guided, plan.step_count)
        self.model.set_logger(Logger(None, []))

    def _use_ppo(self, layout: dict[str, Any], shared: dict[str, Any], guided: bool) -> None:
        layout["log_std_init"] = -2.0 if guided else -0.7
        self.model = PPO(
            "MlpPolicy", self.env, 6e-4, n_steps=64, batch_size=128, policy_kwargs=layout, **shared
        )
        policy = self.model.policy
        self.trunk, self.head = policy.mlp_extractor.policy_net, policy.action_net
        self.optimizer = policy.optimizer

    def _use_sac(self, layout: dict[str, Any], shared: dict[str, Any], guided: bool, steps: int) -> None:
        self.model = SAC(
            "MlpPolicy",
            self.env,
            SAC_LEARNING_RATE,
            BUFFER_SIZE,
            learning_starts=0 if guided else 500,
            tau=0.02,
            gradient_steps=UPDATES_PER_STEP * self.env.num_envs,
            n_steps=RETURN_STEPS if guided else 1,
            ent_coef="auto_0.01" if guided else "auto_0.1",
            policy_kwargs=layout,
            **shared,
        )
        actor = self.model.actor
        self.trunk, self.head, self.optimizer = actor.latent_pi, actor.mu, actor.optimizer
        if guided:
            nn.init.zeros_(actor.log_std.weight)
            nn.init.constant_(actor.log_std.bias, -2.5)
        else:
            self.model.lr_schedule = lambda _: (
                SAC_LEARNING_RATE
                * float(np.clip(2 - 2 * self.step / max(steps, 1), FINAL_LEARNING_RATE_SHARE, 1))
            )

    def predict_mean(self, vectors: Tensor) -> Tensor:
        """The actor's mean, with its gradient."""
        output = self.head(self.trunk(vectors))
        return output.tanh() if isinstance(self.model, SAC) else output

    def advance(self, until: int) -> dict[str, float]:
        if until > self.step:
            self.model.learn(until - self.step, reset_num_timesteps=False)
        self.step, outcomes = self.model.num_timesteps, self.env.outcomes
        self.env.outcomes = []
        return {"training_success": float(np.mean(outcomes))} if outcomes else {}

    def network(self) -> PolicyNetwork:
        network = self._network
        network.trunk.load_state_dict(self.trunk.state_dict())
        with torch.no_grad():
            network.head.weight[self.env.learned_indices] = self.head.weight.cpu()
            network.head.bias[self.env.learned_indices] = self.head.bias.cpu()
        return network

    def state(self) -> dict[str, Any]:
        state = {"step": self.step, "episodes": self.env.episodes, "parameters": self.model.get_parameters()}
        if isinstance(self.model, SAC):
            buffer: Any = self.model.replay_buffer
            arrays = {name: getattr(buffer, name)[: buffer.size()] for name in BUFFER_ARRAYS}
            state |= {"entropy": self.model.log_ent_coef, "buffer": arrays, "position": buffer.pos}
        return state

    def restore(self, state: dict[str, Any]) -> None:
        """The episodes that were under way are dropped, and new ones begin."""
        model = self.model
        self.step, self.env.episodes = state["step"], state["episodes"]
        model.set_parameters(state["parameters"])
        model.set_random_seed((self._seed + self.step) % 2**32)
        model.num_timesteps = self.step
        if "buffer" in state:
            model.log_ent_coef.data.copy_(state["entropy"])
            buffer = model.replay_buffer
            for name, rows in state["buffer"].items():
                getattr(buffer, name)[: len(rows)] = rows
            buffer.pos, buffer.full = state["position"], len(rows) == buffer.buffer_size
            cut = 1 - buffer.dones[buffer.pos - 1]
            buffer.dones[buffer.pos - 1] += cut
            buffer.timeouts[buffer.pos - 1] += cut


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
