"""What a study's TOML file may say. docs/batches.md describes each key."""

import glob
import os
from collections import Counter
from os.path import commonpath
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from reconstruct.core.errors import InputError
from reconstruct.runtime.config_files import ConfigModel, resolve_config_path

StringList = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class BuildSection(ConfigModel):
    quality: str = "standard"
    device: str = "auto"
    hold_out: bool = False
    rasterizer: str = "simbridge"
    segmenter: str = "sam2"
    sam_weights: str | None = None
    robot: str = "panda"
    workers: PositiveInt | None = None
    intrinsics: str | list[float] | None = None
    depth_unit: str | float | None = None
    pose_unit: str | float | None = None
    axes: str | None = None
    poses: str | None = None
    tool_poses: str | None = None
    hand_eye: str | None = None
    color_topic: str | None = None
    depth_topic: str | None = None
    world_frame: str | None = None
    depth_intrinsics: str | list[float] | None = None
    pose_topic: str | None = None
    sensor: str | None = None
    pairs: str | None = None


class EvalSection(ConfigModel):
    episodes: PositiveInt = 50
    seed: NonNegativeInt = 0
    target: str | None = None
    destination: str | None = None
    randomize: bool = False
    ranges: str | None = None
    timeout: float = Field(default=60.0, gt=0, le=1e6)
    videos: NonNegativeInt = 1
    horizon: PositiveFloat | None = None
    real_starts: NonNegativeInt = 10
    workers: PositiveInt | None = None


def _flatten_policy_table(value: Any) -> Any:
    """A table of policies is a list of NAME=P."""
    if not isinstance(value, dict):
        return value
    for name, source in value.items():
        if not isinstance(source, str):
            raise ValueError(f"{name} is {source!r:.40}. Give text, and quote any name that has a dot")
    return [f"{name}={source}" for name, source in value.items()]


class Study(ConfigModel):
    out: str | None = None
    scans: StringList = Field(default_factory=list)
    scenes: StringList = Field(default_factory=list)
    tasks: StringList = Field(default_factory=list)
    policies: Annotated[StringList, BeforeValidator(_flatten_policy_table)] = Field(default_factory=list)
    real: StringList = Field(default_factory=list)
    ray: bool = False
    build: BuildSection = BuildSection()
    eval: EvalSection = EvalSection()


def expand_paths(file: Path, names: list[str]) -> list[Path]:
    """Those written in `file`. A pattern that matches nothing stays as it is, to be refused by name."""
    found = []
    for name in names:
        path = resolve_config_path(file, name)
        pattern = os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111
        matches = [] if path.exists() else sorted(glob.glob(pattern, root_dir=file.parent, recursive=True))  # noqa: PTH207
        found += [file.parent / match for match in matches] or [path]
    return found


def resolve_if_path(file: Path, given: str) -> str:
    """For what may be a name or a path, perhaps with `?options` or `:name` after it."""
    for place in (given, given.partition("?")[0], given.rpartition(":")[0]):
        is_module = given.startswith(f"{place}:") and not place.endswith(".py")
        if place and not is_module and os.path.exists(resolve_config_path(file, place)):  # noqa: PTH110  # It never raises.
            return str(resolve_config_path(file, place).absolute()) + given.removeprefix(place)
    return given


def expand_policies(file: Path, entries: list[str]) -> dict[str, str]:
    """Each by its name. Files that have none go by as much of their paths as tells them apart."""
    from simbridge.policies.names import get_policy_name, parse_policy_arguments
    from simbridge.policies.scripted import BUILT_IN_POLICIES

    pairs: list[tuple[str, str]] = []
    for name, source in parse_policy_arguments(entries).items():
        place, mark, query = source.partition("?")
        matches = expand_paths(file, [place]) if "://" not in place and glob.has_magic(place) else []
        if source in BUILT_IN_POLICIES or not any(path.exists() for path in matches):
            pairs.append((name, source if source in BUILT_IN_POLICIES else resolve_if_path(file, source)))
            continue
        fixed = resolve_config_path(file, place).absolute().parts
        root = Path(*fixed[: next(i for i, part in enumerate(fixed) if glob.has_magic(part))])
        for path in map(Path.absolute, matches):
            own = path.relative_to(commonpath([root, path])).as_posix()
            pairs.append(
                (own if name == get_policy_name(source) else f"{name}/{own}", f"{path}{mark}{query}")
            )
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InputError(
                f"{file}: {count} policies are called {name!r}. Name each pattern, as in NAME=P."
            )
    return dict(pairs)
