"""`simbridge grade`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from reconstruct.core.errors import InputError


def grade(
    scene: Annotated[Path, typer.Argument(metavar="SCENE", help="A scene folder.")],
    task: Annotated[
        str | None, typer.Option("--task", metavar="TASK", help="Grade this task in the scene.")
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="OBJECT", help="The task's object.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")] = False,
) -> None:
    """Say whether a scene is ready, and how to mend what is not."""
    from reconstruct.runtime.progress import report_if_slow
    from simbridge.evaluation import grading
    from simbridge.scene import load_scene
    from simbridge.tasks.catalog import resolve_task

    if target is not None and task is None:
        raise InputError("--target goes with a task. Give --task too.")
    opened = load_scene(scene, "cpu")
    kind, index = (
        None if task is None else resolve_task(task),
        None if target is None else opened.object_index(target),
    )
    with report_if_slow("Grading the scene"):
        result = grading.grade_scene(opened.folder, opened.manifest, kind, index)
    if as_json:
        print(json.dumps({"grade": result.level, **asdict(result)}, indent=2))
        return
    print(f"{result.subject}: {result.level}\n")
    for check in result.list_worst_first():
        print(
            f"{check.level:<8}{check.topic:<9}{check.finding}"
            + (f"\n{'':<17}{check.fix}" if check.fix else "")
        )
