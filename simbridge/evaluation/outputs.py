"""The files of an evaluation: two tables, a replay of each episode, and videos of a few."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

from reconstruct.progress import track
from simbridge.evaluation.episodes import Episode, Trial
from simbridge.evaluation.replays import Replay
from simbridge.evaluation.results import Results
from simbridge.evaluation.settings import Setting
from simbridge.evaluation.videos import write_video
from simbridge.gap.overrides import as_toml

MAX_NAME_LENGTH = 60


def write_outputs(results: Results, folder: Path, videos: int = 1) -> dict[Path, Episode]:
    """Write `episodes.csv`, `results.csv`, the conditions, `replays/` and `videos/` into an existing folder.

    Each policy gets up to `videos` videos in each scene. Returns the path of each, with its episode.
    """
    _write_table(folder / "episodes.csv", results.episode_rows())
    _write_table(folder / "results.csv", results.rows())
    several = len(results.settings) > 1
    _write_conditions(results, folder, several)
    (folder / "replays").mkdir(exist_ok=True)
    for path, episode in _by_path(results.episodes, folder / "replays", ".json", several).items():
        path.write_text(
            _replay(episode, results.settings[episode.trial.scene]).model_dump_json(), encoding="utf-8"
        )
    filmed = _by_path(_worth_watching(results.episodes, videos), folder / "videos", ".webm", several)
    if filmed:
        (folder / "videos").mkdir(exist_ok=True)
        list(track(_film(results, filmed), "Filming episodes", len(filmed)))
    return filmed


def _write_conditions(results: Results, folder: Path, with_scene: bool) -> None:
    """The ranges of each scene that has any, and what was drawn from them."""
    ranges = {name: setting.ranges for name, setting in results.settings.items()}
    keys = list(dict.fromkeys(key for own in ranges.values() for key in own.varied()))
    if not keys:
        return
    for number, (name, own) in enumerate(ranges.items(), start=1):
        path = folder / (f"ranges-{number}-{_safe(name)}.toml" if with_scene else "ranges.toml")
        path.write_text(as_toml(own), encoding="utf-8")
    rows = {}
    for episode in results.episodes:
        trial, by_key = episode.trial, ranges[episode.trial.scene].by_key
        values = {
            key: episode.conditions.get(key, by_key[key].nominal) if key in by_key else "" for key in keys
        }
        rows[trial.scene, trial.number] = {
            "scene": trial.scene,
            "episode": trial.number,
            "seed": trial.seed,
        } | values
    _write_table(folder / "conditions.csv", list(rows.values()))


def _safe(name: str) -> str:
    return re.sub(r"\W+", "_", name, flags=re.ASCII).lower()[-MAX_NAME_LENGTH:]


def _by_path(episodes: Iterable[Episode], folder: Path, suffix: str, with_scene: bool) -> dict[Path, Episode]:
    found: dict[Path, Episode] = {}
    for episode in episodes:
        path = folder / (_file_name(episode, with_scene) + suffix)
        while path in found:  # Names may differ only in characters that a file name cannot have.
            path = path.with_stem(f"{path.stem}_")
        found[path] = episode
    return found


def _replay(episode: Episode, setting: Setting) -> Replay:
    return Replay(
        policy=episode.trial.policy,
        task=setting.task,
        task_version=setting.task_version,
        target=setting.target,
        seed=episode.trial.seed,
        success=episode.success,
        actions=episode.actions.tolist(),
        destination=setting.destination,
        action_space=episode.control.space,
        control_rate=episode.control.rate,
        conditions=dict(episode.conditions),
    )


def _write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _worth_watching(episodes: Sequence[Episode], count: int) -> Iterator[Episode]:
    """Each policy's first episode, then its first with the other outcome, then the rest in order."""

    def group(trial: Trial) -> tuple[str, str]:
        return trial.scene, trial.policy

    ordered = sorted(episodes, key=lambda episode: group(episode.trial))
    for _, members in groupby(ordered, key=lambda episode: group(episode.trial)):
        first, *rest = members
        contrast = [episode for episode in rest if episode.success != first.success][:1]
        yield from list(dict.fromkeys([first, *contrast, *rest]))[:count]


def _file_name(episode: Episode, with_scene: bool) -> str:
    trial = episode.trial
    names = [trial.scene, trial.policy] if with_scene else [trial.policy]
    return "-".join([*map(_safe, names), f"{trial.number:03d}", "success" if episode.success else "failure"])


def _film(results: Results, filmed: Mapping[Path, Episode]) -> Iterator[Path]:
    for scene, paths in groupby(filmed, key=lambda path: filmed[path].trial.scene):
        with closing(results.settings[scene].open()) as env:
            for path in paths:
                write_video(env, filmed[path], path)
                yield path
