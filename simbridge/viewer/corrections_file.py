"""Read and write the viewer's corrections file, keeping its comments and what others changed in it."""

import tomllib
from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any, Self

import tomlkit
from tomlkit.exceptions import TOMLKitError

from reconstruct.core.errors import InputError
from reconstruct.runtime.atomic_output import lock_output, replace_file
from reconstruct.runtime.config_files import MAX_TOML_BYTES, read_toml_table
from reconstruct.runtime.text import read_text

Table = dict[str, Any]


def find_free_path(path: Path) -> Path:
    """Return `path` if nothing is there, or else the first free path that has a number after its stem."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(each for each in numbered if not lexists(each)) if lexists(path) else path


@dataclass(frozen=True)
class CorrectionsFile:
    """One version of a file. A missing file counts as empty."""

    path: Path
    text: str
    table: Table

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            return cls(path, "", {})
        # The text is read first, so that a change between the two reads makes this version outdated.
        return cls(path, read_text(path, MAX_TOML_BYTES), read_toml_table(path))

    def save(self, table: Table) -> Self:
        """Write `table`, and return the new version.

        It goes to a new file beside this one if this version is outdated, or if its layout cannot be kept.
        """
        target = self.path.resolve()
        with lock_output(target.with_name(f"{target.name}.lock"), called=target):
            exists = target.exists()
            is_current = not exists or read_text(target, MAX_TOML_BYTES) == self.text
            text = self._format(table)
            if is_current and text is not None:
                mode = target.stat().st_mode if exists else None
                replace_file(target, text.encode())
                if mode is not None:
                    target.chmod(mode)
                return type(self)(self.path, text, table)
        return type(self)(find_free_path(self.path), "", {}).save(table)

    def _format(self, table: Table) -> str | None:
        """Return this version's text changed to say `table`, or None if tomlkit cannot do that."""
        if not self.text:
            return tomlkit.dumps(table)
        with suppress(TOMLKitError, ValueError):
            document = tomlkit.parse(self.text)
            _update_document(document, self.table, table)
            if tomllib.loads(text := document.as_string()) == table:
                return text
        return None


def _update_document(document: MutableMapping[str, Any], old: Table, new: Table) -> None:
    """Change the values of a TOML document that differ between `old` and `new`, and leave the others."""
    for key, value in new.items():
        before = old.get(key)
        if isinstance(value, dict) and isinstance(before, dict):
            _update_document(document[key], before, value)
        elif value != before and _is_table_array(value) and _is_table_array(before):
            for index in reversed(range(len(old[key]))):
                if old[key][index] not in value:
                    del document[key][index]
            document[key].extend(item for item in value if item not in old[key])
        elif value != before:
            document[key] = value
    for key in old.keys() - new.keys():
        del document[key]


def merge_tables(base: Table, ours: Table, theirs: Table) -> Table:
    """Return the three-way merge of two changed versions of `base`.

    Raises:
        InputError: Both versions changed one value, in different ways.
    """
    merged = {}
    for key in theirs | ours:
        old, our, their = base.get(key), ours.get(key), theirs.get(key)
        if our in (old, their):
            value = their
        elif their == old:
            value = our
        elif all(isinstance(side, dict | None) for side in (old, our, their)):
            value = merge_tables(old or {}, our or {}, their or {}) or None
        elif all(side is None or _is_table_array(side) for side in (old, our, their)):
            old, our, their = old or [], our or [], their or []
            kept = [item for item in their if item in our or item not in old]
            value = [*kept, *(item for item in our if item not in old and item not in their)] or None
        else:
            raise InputError(f"`{key}` was changed both in the file and here.")
        if value is not None:
            merged[key] = value
    return merged


def _is_table_array(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
