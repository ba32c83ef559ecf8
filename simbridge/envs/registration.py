"""Register the tasks under Gymnasium ids, such as `simbridge/Lift-v2`. The number is the task's version."""

from typing import Any

import gymnasium

# The arguments of `make_env` that each id stands for. Those of version 1 keep their short horizons.
ENV_IDS: dict[str, dict[str, Any]] = {
    "Reach-v1": {"task": "reach", "horizon": 4},
    "Reach-v2": {"task": "reach"},
    "Push-v1": {"task": "push", "horizon": 10},
    "Push-v2": {"task": "push"},
    "Lift-v1": {"task": "lift", "horizon": 8},
    "Lift-v2": {"task": "lift"},
    "PickPlace-v1": {"task": "pick_place", "horizon": 14},
    "PickPlace-v2": {"task": "pick_place"},
    "Stack-v1": {"task": "stack", "horizon": 14},
    "Stack-v2": {"task": "stack"},
}


def register_envs() -> None:
    for name, arguments in ENV_IDS.items():
        gymnasium.register(
            f"simbridge/{name}",
            entry_point="simbridge.envs.env:make_env",
            vector_entry_point="simbridge.envs.vector_env:make_vector_env",
            kwargs=arguments,
        )
