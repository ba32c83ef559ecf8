"""Read a user's TOML file and validate it with pydantic, with errors that name the key and the fix."""

import re
import tomllib
from collections.abc import Mapping
from os.path import expanduser
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.runtime.text import read_text

MAX_TOML_BYTES = 4 << 20
MAX_NESTING_LEVELS = 32
STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*""")
LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_NESTING_LEVELS}}}")


class ConfigModel(BaseModel):
    """The base of a configuration schema. It refuses unknown keys, and strings in place of numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)


Config = TypeVar("Config", bound=ConfigModel)


def read_toml_table(path: Path) -> dict[str, Any]:
    """Parse a TOML file into a dict."""
    text = read_text(path, MAX_TOML_BYTES)
    try:
        if LONG_KEY.search(STRING_OR_COMMENT.sub("_", text)):  # Long keys take tomllib quadratic time.
            raise _nesting_error(path)
        table = tomllib.loads(text)
    except RecursionError:
        raise _nesting_error(path) from None
    except tomllib.TOMLDecodeError as error:
        is_bad_escape = "hex" in str(error) or "scape" in str(error)
        advice = " In a path, write / for each backslash." if is_bad_escape else ""
        raise InputError(f"{path} is not valid TOML: {error}.{advice}") from error
    check_nesting(table, path)
    return table


def check_nesting(value: object, where: object) -> None:
    """Refuse tables and lists that are nested more than `MAX_NESTING_LEVELS` deep."""
    level = [value]
    for _ in range(MAX_NESTING_LEVELS + 1):
        containers = {id(item): item for item in level if isinstance(item, Mapping | list)}.values()
        if not containers:
            return
        children = (item.values() if isinstance(item, Mapping) else item for item in containers)
        level = [child for group in children for child in group]
    raise _nesting_error(where)


def _nesting_error(where: object) -> InputError:
    return InputError(
        f"{where} nests tables or lists over {MAX_NESTING_LEVELS} deep, which is the limit. "
        "Check its brackets and dotted keys."
    )


def read_toml(path: Path, model: type[Config]) -> Config:
    """Parse a TOML file, and validate it as `model`."""
    return validate_table(read_toml_table(path), model, path)


def validate_table(table: Mapping[str, Any], model: type[Config], source: object) -> Config:
    """Validate a table as `model`. An error names `source` and the key at fault."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        *outer, last = first["loc"] or ("",)
        if first["type"] == "extra_forbidden":
            if (location := _find_key_location(model, str(last))) is not None:
                raise InputError(f"{source}: the key {last!r} belongs {location}. Move it there.") from error
            known = _find_nested_model(model, outer).model_fields
            raise InputError(f"{source}: {unknown_name_error('key', str(last), known)}") from error
        place = ".".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        value = "" if isinstance(first["input"], dict) else f" is {first['input']!r:.40}"
        reason = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{source}: {place}{value}: {reason}.") from error


def resolve_config_path(file: Path, name: str) -> Path:
    """Resolve a path that is written in the configuration `file`, relative to that file's folder."""
    return file.parent / expanduser(name.replace("\\", "/"))  # noqa: PTH111  # pathlib's may raise.


def _find_key_location(model: type[ConfigModel], key: str) -> str | None:
    """Say where a misplaced key belongs, or return None if no table has such a key."""
    if key in model.model_fields:
        return "at the top, above the first table"
    kinds = ((name, field.annotation) for name, field in model.model_fields.items())
    tables = (name for name, kind in kinds if key in getattr(kind, "model_fields", ()))
    return " or ".join(f"under [{name}]" for name in tables) or None


def _find_nested_model(model: Any, keys: list[Any]) -> Any:
    """Return the pydantic model of the nested table at the path `keys`, which may hold list indices."""
    if not keys:
        return model
    kind = model.model_fields[keys[0]].annotation
    classes = (option for option in (kind, *get_args(kind)) if isinstance(option, type))
    inner = next(option for option in classes if issubclass(option, ConfigModel))
    return _find_nested_model(inner, keys[2 if getattr(kind, "__origin__", None) in (list, dict) else 1 :])
