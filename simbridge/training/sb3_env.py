"""Our vector environment as Stable-Baselines3's, with the network's vector in and its moves out."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.vec_env import VecEnv

from simbridge.envs.vector_env import SceneVectorEnv
from simbridge.policies.learned.inputs import VECTOR_KEY, Arrays, encode_observations
from simbridge.policies.learned.network import PolicyNetwork
from simbridge.policies.learned.outputs import decode_actions
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.randomization.adr import ADR, Boundary
from simbridge.rollout.episode import SeedPurpose, derive_episode_seed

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
