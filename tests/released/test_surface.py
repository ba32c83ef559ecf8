"""surface.txt has a line for each thing that a program may rely on. Lines are added, and never changed."""

import inspect
from pathlib import Path

import gymnasium
import typer

import reconstruct
import simbridge
import simbridge.policies
from reconstruct.scans.options import ScanKeywords
from simbridge.batches.study_file import BuildSection, EvalSection, Study
from simbridge.cli.main import app
from simbridge.correlation.correlate import Correlation
from simbridge.evaluation.results import Results
from simbridge.scene import Scene

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
METHODS = {
    Scene: ("render", "render_batch", "add_to"),
    Results: ("rows", "episode_rows", "comparison_rows"),
    Correlation: ("to_dict",),
    simbridge.Task: ("success", "progress", "goal", "expert"),
}


def of_command(command, words):
    yield words
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        names = (
            [f"argument {arguments.index(each) + 1}"]
            if each in arguments
            else each.opts + each.secondary_opts
        )
        need = "is required" if each.required else f"= {each.default}"
        yield from (f"{words} {name}{' ...' * (each.multiple or each.nargs < 0)} {need}" for name in names)
    for name, inner in getattr(command, "commands", {}).items():
        yield from of_command(inner, f"{words} {name}")


def of_callable(value, name):
    yield name
    if inspect.isclass(value) and issubclass(value, Exception):
        return
    for number, each in enumerate(inspect.signature(value).parameters.values(), start=1):
        place = number if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        yield f"{name}({place}: {each.name}{'' if each.default is each.empty else f' = {each.default!r}'})"


def surface():
    yield from of_command(typer.main.get_command(app), "simbridge")
    for module in (reconstruct, simbridge, simbridge.policies):
        for name in module.__all__:
            yield from of_callable(getattr(module, name), f"{module.__name__}.{name}")
    for kind, names in METHODS.items():
        for name in names:
            yield from of_callable(getattr(kind, name), f"{kind.__name__}.{name}")
    yield from (f"scan keyword {name}" for name in ScanKeywords.__annotations__)
    for table, form in {"": Study, "build.": BuildSection, "eval.": EvalSection}.items():
        yield from (f"study key {table}{name}" for name in form.model_fields)
    yield from (f"Gymnasium id {name}" for name in gymnasium.registry if name.startswith("simbridge/"))


def test_all_that_was_public_is_as_it_was():
    assert not sorted(PINNED - set(surface()))


def test_nothing_becomes_public_unless_it_is_written_down():
    assert not sorted(set(surface()) - PINNED)
