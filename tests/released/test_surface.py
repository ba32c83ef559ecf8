"""Everything in surface.txt still exists, and is documented in the manual. Nothing else is pinned."""

import ast
import inspect
import re
from functools import reduce
from pathlib import Path
from typing import get_args, get_type_hints

import gymnasium
import pytest
import typer

import reconstruct
import simbridge
import simbridge.policies
from simbridge.batches.study_file import BuildSection, EvalSection, Study
from simbridge.cli.main import app
from simbridge.correlation.correlate import Correlation
from simbridge.evaluation.results import Results
from simbridge.rendering.images import View
from simbridge.scene import CameraInfo, ObjectInfo, Scene
from simbridge.tasks.task import TaskState
from tests.released.samples import SAMPLES

ROOT = Path(__file__).parents[2]
PUBLIC_MODULES = (reconstruct, simbridge, simbridge.policies)

# Users meet these classes only as results and arguments, so their names and modules are free to change.
CLASSES = (Scene, ObjectInfo, CameraInfo, View, Results, Correlation, TaskState)
OWNERS = {owner.__name__: owner for owner in (reconstruct, simbridge, *CLASSES)}


def read_surface():
    """Return the entries of surface.txt by section."""
    text = re.sub(r"\n +", " ", Path(__file__).with_name("surface.txt").read_text())
    sections = {}
    for line in text.splitlines():
        if line.startswith("["):
            entries = sections[line.strip("[]")] = []
        elif line and not line.startswith("#"):
            entries.append(line)
    return sections


def list_words(section):
    return " ".join(SURFACE[section]).split()


SURFACE = read_surface()
SCAN_KEYWORDS = list_words("scan keywords")
SCAN_FLAGS = [f"--{name.replace('_', '-')}" for name in SCAN_KEYWORDS]


def parse_usage(usage):
    """Return a command's words, and (name, is repeated, is optional) for its arguments and flags."""
    tokens = usage.replace("READING", " ".join(f"[{flag}]" for flag in SCAN_FLAGS)).split()
    words = [token for token in tokens if re.fullmatch("[a-z]+", token)]
    return words, [(token.strip("[.]"), "..." in token, "[" in token) for token in tokens[len(words) :]]


def parse_call(call):
    """Return a callable's dotted name, its positional parameters, all its parameters, and their defaults."""
    name, _, rest = call.partition("(")
    rest = rest.replace("**READING", ", ".join(f"{keyword}=..." for keyword in SCAN_KEYWORDS))
    arguments = ast.parse(f"def call({rest}: pass").body[0].args
    positional = [each.arg for each in arguments.args]
    keywords = [each.arg for each in arguments.kwonlyargs]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= {key: value for key, value in zip(keywords, arguments.kw_defaults, strict=True) if value}
    if "READING" in call:
        positional = [each for each in positional if each not in SCAN_KEYWORDS]
    names = [each.arg for each in (*arguments.args, *arguments.kwonlyargs)]
    return name, positional, names, {key: ast.literal_eval(value) for key, value in defaults.items()}


def resolve(dotted_name):
    owner, *members = dotted_name.split(".")
    return reduce(getattr, members, OWNERS[owner])


def list_typed_keywords(function, parameter):
    """Return the keys of `Keys` for a parameter `**options: Unpack[Keys]`."""
    (keys,) = get_args(function.__annotations__[parameter.name])
    return list(get_type_hints(keys))


@pytest.mark.parametrize("usage", SURFACE["commands"], ids=lambda usage: " ".join(parse_usage(usage)[0]))
def test_a_command_takes_its_documented_arguments_and_requires_no_others(usage):
    words, documented = parse_usage(usage)
    command = reduce(lambda group, word: group.commands[word], words, typer.main.get_command(app))
    arguments = (each for each in command.params if each.param_type_name == "argument")
    flags = {flag: each for each in command.params for flag in each.opts}
    required = {each.name for each in command.params if each.required}
    for name, is_repeated, is_optional in documented:
        parameter = flags[name] if name.startswith("-") else next(arguments)
        assert parameter.multiple or parameter.nargs < 0 or not is_repeated, name
        if not is_optional:
            required.discard(parameter.name)
    assert not required


@pytest.mark.parametrize("call", SURFACE["calls"], ids=lambda call: call.partition("(")[0])
def test_a_call_keeps_the_positions_and_defaults_of_its_parameters(call):
    name, positional, names, defaults = parse_call(call)
    function = resolve(name)
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    by_position = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert by_position[: len(positional)] == positional
    inspect.Signature(parameters).bind(**dict.fromkeys(set(names) - set(defaults)))
    actual = {each.name: each.default for each in parameters}
    if set(names) - set(actual) and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        actual |= dict.fromkeys(list_typed_keywords(function, parameters[-1]))
    assert set(names) <= set(actual)
    pinned = {key: value for key, value in defaults.items() if value is not ...}
    assert {key: actual[key] for key in pinned} == pinned


@pytest.mark.parametrize("entry", SURFACE["names"], ids=lambda entry: entry.split()[0])
def test_a_module_or_class_keeps_its_members(entry):
    name, *members = entry.split()
    owner = resolve(name)
    assert set(members) <= {*dir(owner), *getattr(owner, "__all__", ()), *inspect.get_annotations(owner)}


def test_reset_takes_its_options(open_env):
    env = open_env(SAMPLES / "scene")
    values = {
        "conditions": {"motors.delay_s": 0.1},
        "joint_positions": env.reset(seed=0)[0]["joint_positions"],
        "object_poses": {"mug": simbridge.load_scene(SAMPLES / "scene", "cpu").objects["mug"].pose},
    }
    env.reset(seed=0, options={name: values[name] for name in list_words("reset options")})


def test_a_study_file_keeps_its_keys():
    models = {"study": Study, "build": BuildSection, "eval": EvalSection}
    for entry in SURFACE["study keys"]:
        table, *keys = entry.replace("READING", " ".join(SCAN_KEYWORDS)).split()
        assert set(keys) <= set(models[table].model_fields)


def test_the_gymnasium_ids_are_registered():
    assert {f"simbridge/{name}" for name in list_words("gymnasium ids")} <= set(gymnasium.registry)


@pytest.fixture(scope="module")
def documented():
    """The names and flags in the manual's code blocks and code spans."""
    pages = [page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    code = " ".join(span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL))
    return {*re.findall(r"\w+", code), *re.findall(r"(?<![\w-])--?[a-z][\w-]*", code)}


def test_everything_that_is_pinned_is_in_the_manual(documented):
    pinned = {*SCAN_FLAGS, *list_words("reset options")}
    for words, parameters in map(parse_usage, SURFACE["commands"]):
        pinned |= {*words, *(name for name, *_ in parameters if name.startswith("-"))}
    for name, _, parameters, _ in map(parse_call, SURFACE["calls"]):
        pinned |= {name.rpartition(".")[2], *parameters} - set(SCAN_KEYWORDS)
    for entry in SURFACE["names"] + SURFACE["study keys"]:
        pinned |= set(entry.split()[1:]) - {"READING"}
    pinned |= {part for name in list_words("gymnasium ids") for part in name.split("-")}
    assert not sorted(pinned - documented)


def test_every_exported_name_is_in_the_manual(documented):
    assert not sorted({name for module in PUBLIC_MODULES for name in module.__all__} - documented)
