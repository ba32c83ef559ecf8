"""The table of tasks, finding a user's own, and the choice of a target for one."""

import inspect
import logging
from os import PathLike, fspath

from reconstruct.core.errors import InputError, unknown_name
from reconstruct.scene.masses import plausible_range
from simbridge.core.user_imports import find_named, import_named
from simbridge.sim.world import World
from simbridge.tasks import custom
from simbridge.tasks.lift import Lift
from simbridge.tasks.pick_place import PickPlace, Stack
from simbridge.tasks.push import Push
from simbridge.tasks.reach import Reach
from simbridge.tasks.target import Target
from simbridge.tasks.task import Task, refusal

log = logging.getLogger(__name__)

TASKS: dict[str, type[Task]] = {task.name: task for task in (Reach, Push, Lift, PickPlace, Stack)}

TaskLike = str | PathLike[str] | type[custom.Task]

REASONS_SHOWN = 3


def task_class(given: TaskLike) -> type[Task]:
    """From a name of ours, or a user's class, `file.py`, `file.py:Class` or `module:Class`."""
    found: object = fspath(given) if isinstance(given, PathLike) else given
    if isinstance(found, str):
        if found in TASKS:
            return TASKS[found]
        if found.endswith(".py"):
            found = _only_task_in(found)
        elif ":" in found:
            found = find_named("task", found, _is_own)
        else:
            raise unknown_name("task", found, [*TASKS, "file.py", "module:Class"])
    if isinstance(found, custom.Task):
        name = type(found).__name__
        raise InputError(f"The task is an instance of {name}. Give the class, as each episode makes its own.")
    if not inspect.isclass(found) or not issubclass(found, custom.Task):
        raise InputError(f"The task {given!r:.80} is no name of ours, and no subclass of simbridge.Task.")
    kind = custom.adapted(found)
    if kind.name in TASKS:
        raise InputError(f"The task {found.__name__} is called {kind.name!r}, like one of ours. Rename it.")
    return kind


def make_task(kind: type[Task], world: World, target: int | None, destination: str | None = None) -> Task:
    """The task on the object with index `target`. With None, on the most suitable one if it needs any."""
    if destination is not None and not kind.takes_destination:
        raise InputError(f"The task {kind.name!r} takes no destination. pick_place and stack do.")
    if target is not None:
        if kind.needs_target and world.manifest.objects[target].anchored:
            raise refusal(kind.name, Target(world, target), "it is anchored")
        return kind(world, Target(world, target), destination)
    if not kind.needs_target:
        return kind(world, None)
    entries = world.manifest.objects
    if not entries:
        raise InputError(f"{world.folder} has no movable object to {kind.name}. The task `reach` needs none.")
    reasons, stored = [], world.manifest
    # What is too heavy throughout its range comes last, since an assumed mass does not refuse it.
    ranks = [
        (plausible_range(each.mass)[0] > world.arm.model.payload, kind.awkwardness(each)) for each in entries
    ]
    for index in sorted(range(len(entries)), key=ranks.__getitem__):
        try:
            task = make_task(kind, world, index, destination)
        except InputError as error:
            reasons.append(str(error))
            world.manifest = stored  # The refused task may have lightened its target.
            world.rebuild()
        else:
            log.info("No target was named, so the task in %s is to %s.", world.folder.name, task.instruction)
            return task
    shown = "\n  ".join(list(dict.fromkeys(reasons))[:REASONS_SHOWN])
    raise InputError(f"No object in {world.folder} suits the task {kind.name!r}.\n  {shown}")


def _is_own(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, custom.Task) and value is not custom.Task


def _only_task_in(file: str) -> object:
    found = {name: value for name, value in vars(import_named("task", file, file)).items() if _is_own(value)}
    if len(found) != 1:
        fix = f"Name one, as in {file}:{next(iter(found))}." if found else "Write one in it."
        raise InputError(f"{file} has {len(found)} subclasses of simbridge.Task. {fix}")
    return next(iter(found.values()))
