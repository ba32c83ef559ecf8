"""Drive an environment as a user's own loop would."""

import numpy as np

STAY_OPEN = np.array([0, 0, 0, 0, 0, 0, -1.0])
STAY_CLOSED = np.array([0, 0, 0, 0, 0, 0, 1.0])


def expert_episode(env, seed):
    """What `step` returned at each step of the expert's episode."""
    env.reset(seed=seed)
    expert, steps = env.expert(), []
    while not steps or not any(steps[-1][2:4]):
        steps.append(env.step(expert(env.observe(["joint_positions", "gripper", "tool_pose", "state"]))))
    return steps


def expert_succeeds(env, seed):
    return expert_episode(env, seed)[-1][4]["is_success"]


def repeat(env, action, count):
    """What the last of `count` steps with one action returned."""
    return [env.step(action) for _ in range(count)][-1]
