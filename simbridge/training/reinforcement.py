"""PPO and SAC, by Stable-Baselines3. The actor's layers are copied into our own network to be stored."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.logger import Logger
from torch import Tensor, nn

from simbridge.policies.learned.network import PolicyNetwork
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.training.plan import TrainingConfig
from simbridge.training.sb3_env import SB3VecEnv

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
