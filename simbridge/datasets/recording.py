"""Play one demonstration beside the physics. Its pictures are drawn afterwards, and only if it is kept."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from simbridge.envs.config import Interface
from simbridge.envs.observations import visual
from simbridge.envs.simulation import Simulation
from simbridge.policies.runner import PolicyRunner
from simbridge.robots.control_modes import ARM, GRIPPER, join_groups

FRAMES_AT_ONCE = 16
NUDGE_SECONDS = 0.2
CALM = 0.7  # The time without nudges, against that with them, in which a policy gets its fine work done.
ROOM, LEAST_SHARE = 0.08, 0.2  # Nudges shrink within this distance of the target, which they would topple.
NUDGE_AXES = join_groups({ARM: [1, 1, 0.7, 0.3, 0.3, 1.5], GRIPPER: [0]})


@dataclass(frozen=True)
class Take:
    """Row i is what was seen before action i, and what came of that action."""

    seed: int
    success: bool
    conditions: Mapping[str, float]
    observations: dict[str, np.ndarray]
    actions: np.ndarray
    rewards: np.ndarray
    excess: str  # Which of the policy's values were far outside their bounds, if any.
    still_progressing: bool  # Whether the horizon ended it while it was getting closer to success.


def record(
    seed: int, noise: float, wanted: Interface, keep_failure: bool, runner: PolicyRunner, env: Simulation
) -> Take:
    """With `noise` the arm is nudged off its way. The actions kept are those that the policy meant."""
    env.set_interface(replace(runner.interface, observations=()))
    env.reset(seed=seed)
    names = visual(wanted.observations)
    seen, snapshots, unclipped, actions, rewards = [], [], [], [], []
    for action, nudge in zip(runner.iterate_actions(env, seed), _nudges(env, seed, noise), strict=False):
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
        groups = (snapshots[i : i + FRAMES_AT_ONCE] for i in range(0, len(snapshots), FRAMES_AT_ONCE))
        frames = [frame for group in groups for frame in env.rig.observe_each(names, group)]
        stacked |= {name: np.array([frame[name] for frame in frames]) for name in names}
    return Take(
        seed,
        info["is_success"],
        env.conditions,
        stacked,
        np.array(actions),
        np.array(rewards),
        env.actions.explain_excess(np.array(unclipped)),
        env.timed_out_in_progress,
    )


def _nudges(env: Simulation, seed: int, noise: float) -> Iterator[np.ndarray | float]:
    rng, world, target = np.random.default_rng([seed, 2]), env.world, env.context.target
    while True:
        delta = noise * max(0.0, rng.uniform(-CALM, 1)) * rng.standard_normal(len(NUDGE_AXES)) * NUDGE_AXES
        for _ in range(world.control.count_steps(NUDGE_SECONDS)):
            if not delta.any():
                yield 0.0
                continue
            near = (
                []
                if target is None
                else world.client.find_closest_points(world.robot.body, target.body, ROOM)
            )
            share = max(LEAST_SHARE, min((point.distance for point in near), default=ROOM) / ROOM)
            joints = world.robot.read_encoders()
            yield env.actions.from_delta(share * delta, joints) - env.actions.from_delta(0 * delta, joints)
