"""Read a file that a user wrote into a checked record."""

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
    """Unknown keys are refused, and a word is never taken for a number."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)


Config = TypeVar("Filled", bound=ConfigModel)


def read_toml_table(path: Path) -> dict[str, Any]:
    """Parse a TOML file into a dict."""
    text = read_text(path, MAX_TOML_BYTES)
    try:
        if LONG_KEY.search(STRING_OR_COMMENT.sub("_", text)):  # Parsing one takes the square of its length.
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
    """Refuse tables and lists that lie more than `MAX_NESTING_LEVELS` deep in each other."""
    level = [value]
    for _ in range(MAX_NESTING_LEVELS + 1):
        containers = {id(each): each for each in level if isinstance(each, Mapping | list)}.values()
        if not containers:
            return
        level = [
            inner for each in containers for inner in (each.values() if isinstance(each, Mapping) else each)
        ]
    raise _nesting_error(where)


def _nesting_error(where: object) -> InputError:
    return InputError(
        f"{where} nests tables or lists over {MAX_NESTING_LEVELS} deep, which is the limit. "
        "Check its brackets and dotted keys."
    )


def read_toml(path: Path, form: type[Config]) -> Config:
    """Parse a TOML file, and validate it as `form`."""
    return validate_table(read_toml_table(path), form, path)


def validate_table(table: Mapping[str, Any], form: type[Config], source: object) -> Config:
    """Validate a table as `form`. A refusal names `source` and the key at fault."""
    try:
        return form.model_validate(table)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        *outer, last = first["loc"] or ("",)
        if first["type"] == "extra_forbidden":
            if (home := _find_key_location(form, str(last))) is not None:
                raise InputError(f"{source}: the key {last!r} belongs {home}. Move it there.") from error
            raise InputError(
                f"{source}: {unknown_name_error('key', str(last), _find_nested_model(form, outer).model_fields)}"
            ) from error
        place = ".".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        value = "" if isinstance(first["input"], dict) else f" is {first['input']!r:.40}"
        raise InputError(
            f"{source}: {place}{value}: {first['msg'].removeprefix('Value error, ')}."
        ) from error


def resolve_config_path(file: Path, name: str) -> Path:
    """A path that was written in `file`."""
    return file.parent / expanduser(name.replace("\\", "/"))  # noqa: PTH111  # It never raises.


def _find_key_location(form: type[ConfigModel], key: str) -> str | None:
    """For a key that is right, but in the wrong table."""
    if key in form.model_fields:
        return "at the top, above the first table"
    kinds = ((name, field.annotation) for name, field in form.model_fields.items())
    tables = (name for name, kind in kinds if key in getattr(kind, "model_fields", ()))
    return " or ".join(f"under [{name}]" for name in tables) or None


def _find_nested_model(form: Any, keys: list[Any]) -> Any:
    """The form of the table under these keys. A list or a dict of forms takes one more key."""
    if not keys:
        return form
    kind = form.model_fields[keys[0]].annotation
    inner = next(
        each for each in (kind, *get_args(kind)) if isinstance(each, type) and issubclass(each, ConfigModel)
    )
    return _find_nested_model(inner, keys[2 if getattr(kind, "__origin__", None) in (list, dict) else 1 :])
