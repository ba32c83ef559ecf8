"""The table of built-in tasks, and the lookup of a task by its name, its file or its class."""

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
    """The placeholder for `task=None`. Its episodes have no goal and never end."""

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
    task: object = fspath(given) if isinstance(given, PathLike) else given
    if isinstance(task, str):
        if task in TASKS:
            return TASKS[task]
        if task.endswith(".py"):
            task = _find_only_task(task)
        elif ":" in task:
            task = import_user_object("task", task, _is_user_task)
        else:
            raise unknown_name_error("task", task, [*TASKS, "file.py", "module:Class"])
    if isinstance(task, Task):
        name = type(task).__name__
        raise InputError(f"The task is an instance of {name}. Give the class, as each episode makes its own.")
    if not inspect.isclass(task) or not issubclass(task, Task):
        raise InputError(f"The task {given!r:.80} is not a built-in name or a subclass of simbridge.Task.")
    _validate_task(task)
    return task


def _validate_task(task: type[Task]) -> None:
    label = task.__name__
    if inspect.isabstract(task):
        raise InputError(f"The task {label} has no rule for success. Give it a method success(self, now).")
    check_horizon(f"{label}.seconds", task.seconds)
    check_integer(f"{label}.version", task.version, at_least=1)
    if not isinstance(task.name, str) or not task.name:
        raise InputError(f"{label}.name is {task.name!r:.60}. Give some text, or leave it out.")
    if TASKS.get(task.name, task) is not task:
        raise InputError(f"The task {label} is called {task.name!r}, like a built-in task. Rename it.")


def _is_user_task(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, Task) and value not in (Task, *TASKS.values())


def _find_only_task(file: str) -> object:
    module = import_user_module("task", file, file)
    tasks = {name: value for name, value in vars(module).items() if _is_user_task(value)}
    if len(tasks) != 1:
        fix = f"Name one, as in {file}:{next(iter(tasks))}." if tasks else "Write one in it."
        raise InputError(f"{file} has {len(tasks)} subclasses of simbridge.Task. {fix}")
    return next(iter(tasks.values()))
