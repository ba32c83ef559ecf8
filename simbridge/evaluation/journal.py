"""A file of the episodes that have ended, a line of JSON each, from which an interrupted run goes on."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple
from hashlib import sha256
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError, is_disk_full
from reconstruct.versions import check_version
from simbridge.control import Control
from simbridge.evaluation.episodes import Episode, Place, Trial
from simbridge.evaluation.settings import Setting

HEADER = b'{"simbridge": "episodes", "format_version": 1}\n'


def journal_beside(out: Path) -> Path:
    """That of a command whose output folder is written only at the end."""
    return out.parent / f".{out.name}.episodes.jsonl"


class Journal:
    """An episode is taken from it only if its scene, task, ranges, seed and policy are all unchanged.

    Those with a policy's error are not kept, so they are tried again. Without a path, nothing is.
    """

    def __init__(
        self, path: Path | None, settings: Mapping[Place, Setting], stamps: Mapping[str, str]
    ) -> None:
        self._path, self._stamps = path, stamps
        self._places = {place: setting.stamp() for place, setting in settings.items()}
        self._entries = {}
        try:
            content = path.read_bytes() if path and path.exists() else b""
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. Give a file to keep episodes in."
            ) from error
        if stated := re.match(rb'{"simbridge": "episodes", "format_version": (\d+)}', content):
            check_version(path, int(stated[1]), 1)
        if not content.startswith(HEADER[: len(content)]):
            raise InputError(f"{path} is not a file of episodes that simbridge kept. Give a new file.")
        self._is_new = len(content) < len(HEADER)
        for line in content.splitlines()[1:]:
            with suppress(ValueError, KeyError, TypeError):  # A kill may have cut it short.
                entry = json.loads(line)
                self._entries[entry["key"]] = entry

    def find(self, trial: Trial) -> Episode | None:
        if (entry := self._entries.get(self.key(trial))) is None:
            return None
        actions, control = np.array(entry["actions"]), Control(*entry["control"])
        return Episode(
            trial,
            entry["success"],
            entry["progress"],
            actions,
            control,
            entry["conditions"],
            entry["failure"],
            gauges=entry["gauges"],
        )

    def add(self, episode: Episode) -> None:
        if self._path is None or episode.error:
            return
        entry = {
            name: getattr(episode, name)
            for name in ("success", "progress", "conditions", "failure", "gauges")
        }
        entry |= {"key": self.key(episode.trial), "actions": episode.actions.tolist()}
        entry["control"] = episode.control.space, episode.control.rate
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("wb" if self._is_new else "ab") as file:
                file.write(HEADER * self._is_new + b"\n" + json.dumps(entry).encode())
        except OSError as error:
            if is_disk_full(error):
                raise
            raise InputError(f"Cannot write {self._path}: {error.strerror}. Choose another place.") from error
        self._is_new = False

    def key(self, trial: Trial) -> str:
        facts = (self._places[trial.place], self._stamps[trial.policy], astuple(trial))
        return sha256(json.dumps(facts).encode()).hexdigest()[:24]
