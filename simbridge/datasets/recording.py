"""Play one demonstration beside the physics. Its pictures are drawn afterwards, and only if it is kept."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from simbridge.envs.config import PolicyInterface
from simbridge.envs.observations import select_visual_names
from simbridge.envs.simulation import Simulation
from simbridge.policies.runner import PolicyRunner
from simbridge.robots.control_modes import ARM, GRIPPER, join_groups

RENDER_BATCH_FRAMES = 16
NOISE_HOLD_S = 0.2
NOISE_FREE_RATIO = (
    0.7  # The time without nudges, against that with them, in which a policy gets its fine work done.
)
NOISE_FADE_DISTANCE_M, MIN_NOISE_SCALE = (
    0.08,
    0.2,
)  # Nudges shrink within this distance of the target, which they would topple.
NOISE_AXIS_WEIGHTS = join_groups({ARM: [1, 1, 0.7, 0.3, 0.3, 1.5], GRIPPER: [0]})


@dataclass(frozen=True)
class RecordedEpisode:
    """Row i is what was seen before action i, and what came of that action."""

    seed: int
    success: bool
    conditions: Mapping[str, float]
    observations: dict[str, np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray
    excess: str  # Which of the policy's values were far outside their bounds, if any.
    still_progressing: bool  # Whether the horizon ended it while it was getting closer to success.


def record_episode(
    seed: int,
    noise: float,
    wanted: PolicyInterface,
    keep_failure: bool,
    runner: PolicyRunner,
    env: Simulation,
) -> RecordedEpisode:
    """With `noise` the arm is nudged off its way. The actions kept are those that the policy meant."""
    env.set_interface(replace(runner.interface, observations=()))
    env.reset(seed=seed)
    names = select_visual_names(wanted.observations)
    seen, snapshots, unclipped, actions, rewards = [], [], [], [], []
    for action, nudge in zip(
        runner.iterate_actions(env, seed), _sample_action_noise(env, seed, noise), strict=False
    ):
        seen.append(env.observe([name for name in wanted.observations if name not in names]))
        snapshots.append(replace(env.snapshot(), image_size=wanted.image_size))
        unclipped.append(action)
        # Rounded as they are stored, so that the stored ones repeat the episode.
        actions.append(action.clip(env.actions.low, env.actions.high).astype(np.float32))
        reward, terminated, truncated, info = env.advance(actions[-1].astype(float) + nudge)
        rewards.append(reward)
        if terminated or truncated:
            break
    stacked = {name: np.array([each[name] for each in seen]) for name in seen[0]}
    if names and (info["is_success"] or keep_failure):
        groups = (
            snapshots[i : i + RENDER_BATCH_FRAMES] for i in range(0, len(snapshots), RENDER_BATCH_FRAMES)
        )
        frames = [frame for group in groups for frame in env.rig.observe_each(names, group)]
        stacked |= {name: np.array([frame[name] for frame in frames]) for name in names}
    return RecordedEpisode(
        seed,
        info["is_success"],
        env.conditions,
        stacked,
        np.array(actions),
        np.array(rewards),
        env.actions.explain_excess(np.array(unclipped)),
        env.timed_out_in_progress,
    )


def _sample_action_noise(env: Simulation, seed: int, noise: float) -> Iterator[np.ndarray | float]:
    rng, world, target = np.random.default_rng([seed, 2]), env.world, env.context.target
    while True:
        delta = (
            noise
            * max(0.0, rng.uniform(-NOISE_FREE_RATIO, 1))
            * rng.standard_normal(len(NOISE_AXIS_WEIGHTS))
            * NOISE_AXIS_WEIGHTS
        )
        for _ in range(world.control.count_steps(NOISE_HOLD_S)):
            if not delta.any():
                yield 0.0
                continue
            near = (
                []
                if target is None
                else world.client.find_closest_points(world.robot.body, target.body, NOISE_FADE_DISTANCE_M)
            )
            share = max(
                MIN_NOISE_SCALE,
                min((point.distance for point in near), default=NOISE_FADE_DISTANCE_M)
                / NOISE_FADE_DISTANCE_M,
            )
            joints = world.robot.read_encoders()
            yield env.actions.from_delta(share * delta, joints) - env.actions.from_delta(0 * delta, joints)
