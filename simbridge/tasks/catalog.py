"""The table of tasks, and the choice of a target for one."""

import logging

from reconstruct.errors import InputError, unknown_name
from simbridge.physics.world import World
from simbridge.tasks.lift import Lift
from simbridge.tasks.push import Push
from simbridge.tasks.reach import Reach
from simbridge.tasks.target import Target
from simbridge.tasks.task import Task, refusal

log = logging.getLogger(__name__)

TASKS: dict[str, type[Task]] = {task.name: task for task in (Reach, Push, Lift)}

REASONS_SHOWN = 3


def task_class(name: str) -> type[Task]:
    if not isinstance(name, str) or name not in TASKS:
        raise unknown_name("task", str(name), TASKS)
    return TASKS[name]


def make_task(kind: type[Task], world: World, target: int | None) -> Task:
    """The task on the object with index `target`. With None, on the most suitable one if it needs any."""
    if target is not None:
        if kind.needs_target and world.manifest.objects[target].anchored:
            raise refusal(kind.name, Target(world, target), "it is anchored")
        return kind(world, Target(world, target))
    if not kind.needs_target:
        return kind(world, None)
    entries = world.manifest.objects
    if not entries:
        raise InputError(f"{world.folder} has no movable object to {kind.name}. The task `reach` needs none.")
    reasons = []
    for index in sorted(range(len(entries)), key=lambda index: kind.awkwardness(entries[index])):
        try:
            task = make_task(kind, world, index)
        except InputError as error:
            reasons.append(str(error))
            world.rebuild()
        else:
            log.info(
                "No target was named, so the task in %s is to %s %s.",
                world.folder.name,
                kind.name,
                task.target,
            )
            return task
    shown = "\n  ".join(list(dict.fromkeys(reasons))[:REASONS_SHOWN])
    raise InputError(f"No object in {world.folder} suits the task {kind.name!r}.\n  {shown}")
