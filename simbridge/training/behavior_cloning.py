"""Behavior cloning with action chunking and an L1 loss, on batches mixed from several pools of examples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from simbridge.policies.learned.features import VECTOR_KEY
from simbridge.policies.learned.network import PolicyNetwork
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.robots.control_modes import ARM, GRIPPER, join_groups, split_groups
from simbridge.training.data import MOVES_KEY, VALID_KEY, Examples

BATCH_SIZE = 64
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.05
WARMUP_SHARE = 0.03
MIN_RELATIVE_SCALE = 0.3  # A floor on each action scale, relative to the largest, so noise is not amplified.

# Random shift augmentation moves images by up to this share of their longer side, to prevent overfitting.
MAX_SHIFT_SHARE = 0.03


class BehaviorCloning:
    """The behavior cloning learner. `pools` pairs each set of examples with its share of a batch."""

    keeps_best = False  # The learning rate decays to zero, and short evaluations would choose by luck.

    def __init__(self, spec: TrainedPolicySpec, steps: int, seed: int, device: torch.device) -> None:
        self.step = 0
        self._steps, self._seed, self._device = steps, seed, device
        self.pools: Sequence[tuple[Examples, float]] = []
        self._network = PolicyNetwork(spec).to(device)
        self._optimizer = torch.optim.AdamW(self._network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)

    def fit_scales(self, examples: Examples) -> None:
        """Set the network's input and output normalization from the examples."""
        moves = examples[MOVES_KEY][examples[VALID_KEY]]
        spread = split_groups(moves.std(axis=0))[ARM]
        scale = join_groups({ARM: spread.clip(min=MIN_RELATIVE_SCALE * spread.max() + 1e-6), GRIPPER: [1.0]})
        network = self._network
        network.vector_mean.copy_(torch.from_numpy(examples[VECTOR_KEY].mean(axis=0)))
        network.move_mean.copy_(torch.from_numpy(moves.mean(axis=0)))
        network.move_scale.copy_(torch.from_numpy(scale))

    def advance(self, until: int) -> dict[str, float]:
        network = self._network.train()
        losses = []
        for step in range(self.step, until):
            share = (step + 0.5) / self._steps
            self._optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(share / WARMUP_SHARE, 1 - share)
            batch = self._sample_batch(np.random.default_rng([self._seed, step]))
            errors = ((network(batch) - batch[MOVES_KEY]) / network.move_scale).abs().mean(dim=2)
            loss = (errors * batch[VALID_KEY]).sum() / batch[VALID_KEY].sum()
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            losses.append(loss.detach())
        self.step = max(self.step, until)
        return {"loss": torch.stack(losses).mean().item()} if losses else {}

    def network(self) -> PolicyNetwork:
        return self._network

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "network": self._network.state_dict(),
            "adam": self._optimizer.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self._network.load_state_dict(state["network"])
        self._optimizer.load_state_dict(state["adam"])

    def _sample_batch(self, rng: np.random.Generator) -> Mapping[str, torch.Tensor]:
        counts = rng.multinomial(BATCH_SIZE, [share for _, share in self.pools])
        picks = [
            (pool, rng.integers(len(pool[MOVES_KEY]), size=n))
            for (pool, _), n in zip(self.pools, counts, strict=True)
        ]
        batch = {name: np.concatenate([pool[name][rows] for pool, rows in picks]) for name in picks[0][0]}
        for name in batch:
            if name.startswith(("rgb_", "depth_")):
                batch[name] = _shift_randomly(batch[name], rng)
        return {name: torch.from_numpy(rows).to(self._device) for name, rows in batch.items()}


def _shift_randomly(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = images.shape[1:3]
    max_shift = round(MAX_SHIFT_SHARE * max(height, width))
    padding = [(0, 0), (max_shift, max_shift), (max_shift, max_shift), (0, 0)]
    padded = np.pad(images, padding[: images.ndim], mode="edge")
    corners = rng.integers(2 * max_shift + 1, size=(len(images), 2))
    return np.array([padded[i, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)])
