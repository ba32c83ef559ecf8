"""What a result was measured on: its scene, target, destination and version of the task."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from simbridge.tables.rows import Row

SETUP_FIELDS = ("scene", "target", "destination", "task_version", "instruction")
# The built-in tasks' instructions. They alone name the target in a sheet that has no column for it.
TARGET_IN_INSTRUCTION = re.compile(
    r"pick up (.+)|push (.+) onto the green spot|(?:put|stack) (.+?) (?:into|on) .+"
    r"|move the gripper .* above (.+)"
)


class TrialSetup(NamedTuple):
    """A field is empty where the table does not say. A row of `results.csv` may sum up several of each."""

    scene: frozenset[str] = frozenset()
    target: frozenset[str] = frozenset()
    destination: frozenset[str] = frozenset()
    task_version: frozenset[str] = frozenset()
    instruction: frozenset[str] = frozenset()
    is_from_eval: bool = (
        False  # Whether `eval` wrote the row. Its scene's name is then that of a scene folder.
    )

    def list_names(self, field: str) -> frozenset[str]:
        """The names in one of `SETUP_FIELDS`, in one letter case."""
        return frozenset(name.casefold() for name in getattr(self, field))

    def find_conflicts(self, other: "TrialSetup", fields: Iterable[str]) -> list[str]:
        """The fields that both setups state, with no name in common."""
        both = ((field, self.list_names(field), other.list_names(field)) for field in fields)
        return [field for field, own, others in both if own and others and not own & others]


def read_setup(row: Row) -> TrialSetup:
    is_from_eval = bool(row["seed"] and row["joints_rad"])
    instruction, target = row["instruction"] if is_from_eval else "", row["target"]
    if instruction and "target" not in row.cells and (match := TARGET_IN_INSTRUCTION.fullmatch(instruction)):
        target = next(name for name in match.groups() if name)
    return _make_setup(
        row["scene"], target, row["destination"], row["task_version"], instruction, is_from_eval
    )


@lru_cache(maxsize=1024)
def _make_setup(
    scene: str, target: str, destination: str, version: str, instruction: str, is_from_eval: bool
) -> TrialSetup:
    def split(cell: str) -> frozenset[str]:
        return frozenset(filter(None, cell.split("; ")))

    version = re.sub(r"[.,]0+$", "", version)
    instructions = frozenset([instruction] if instruction else [])
    return TrialSetup(
        split(scene), split(target), split(destination), split(version), instructions, is_from_eval
    )
