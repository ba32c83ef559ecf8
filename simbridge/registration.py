"""The tasks under Gymnasium's names, such as `simbridge/Lift-v1`. The number is the task's version."""

from importlib.util import find_spec

IDS = {
    "reach": "Reach-v1",
    "push": "Push-v1",
    "lift": "Lift-v1",
    "pick_place": "PickPlace-v1",
    "stack": "Stack-v1",
}


def register() -> None:
    if find_spec("gymnasium") is None:  # A host that only renders need not have it.
        return
    import gymnasium

    for task, name in IDS.items():
        gymnasium.register(
            f"simbridge/{name}",
            entry_point="simbridge.environment:make_env",
            vector_entry_point="simbridge.vector.environment:make_vector_env",
            kwargs={"task": task},
        )
