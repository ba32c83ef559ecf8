"""The table of built-in tasks, and finding a task from its name, its file or its class."""

import inspect
import math
from os import PathLike, fspath

from reconstruct.core.errors import InputError, unknown_name_error
from simbridge.core.arguments import check_integer
from simbridge.core.user_imports import import_user_module, import_user_object
from simbridge.tasks.lift import Lift
from simbridge.tasks.pick_place import PickPlace, Stack
from simbridge.tasks.push import Push
from simbridge.tasks.reach import Reach
from simbridge.tasks.task import Task, TaskContext, TaskState, check_horizon

TASKS: dict[str, type[Task]] = {task.name: task for task in (Reach, Push, Lift, PickPlace, Stack)}

TaskLike = str | PathLike[str] | type[Task]


class NoTask(Task):
    """The task of an environment that was given none. Its episodes have no goal and never end."""

    seconds = math.inf
    needs_target = False
    start_requirement = "the arm clear of the scene"

    def success(self, now: TaskState) -> bool:
        return False

    @classmethod
    def format_instruction(cls, context: TaskContext) -> str:
        return ""


def resolve_task(given: TaskLike) -> type[Task]:
    """Return the task for a built-in name, a class, `file.py`, `file.py:Class` or `module:Class`."""
    found: object = fspath(given) if isinstance(given, PathLike) else given
    if isinstance(found, str):
        if found in TASKS:
            return TASKS[found]
        if found.endswith(".py"):
            found = _find_only_task(found)
        elif ":" in found:
            found = import_user_object("task", found, _is_user_task)
        else:
            raise unknown_name_error("task", found, [*TASKS, "file.py", "module:Class"])
    if isinstance(found, Task):
        name = type(found).__name__
        raise InputError(f"The task is an instance of {name}. Give the class, as each episode makes its own.")
    if not inspect.isclass(found) or not issubclass(found, Task):
        raise InputError(f"The task {given!r:.80} is no name of ours, and no subclass of simbridge.Task.")
    _validate_task(found)
    return found


def _validate_task(task: type[Task]) -> None:
    label = task.__name__
    if inspect.isabstract(task):
        raise InputError(f"The task {label} has no rule for success. Give it a method success(self, now).")
    check_horizon(f"{label}.seconds", task.seconds)
    check_integer(f"{label}.version", task.version, at_least=1)
    if not isinstance(task.name, str) or not task.name:
        raise InputError(f"{label}.name is {task.name!r:.60}. Give some text, or leave it out.")
    if TASKS.get(task.name, task) is not task:
        raise InputError(f"The task {label} is called {task.name!r}, like one of ours. Rename it.")


def _is_user_task(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, Task) and value not in (Task, *TASKS.values())


def _find_only_task(file: str) -> object:
    found = {
        name: value
        for name, value in vars(import_user_module("task", file, file)).items()
        if _is_user_task(value)
    }
    if len(found) != 1:
        fix = f"Name one, as in {file}:{next(iter(found))}." if found else "Write one in it."
        raise InputError(f"{file} has {len(found)} subclasses of simbridge.Task. {fix}")
    return next(iter(found.values()))
