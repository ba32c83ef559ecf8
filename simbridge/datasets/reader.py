"""Read a LeRobot data set of version 3.0, whether simbridge or another tool wrote it."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.runtime.hashing import hash_file, hash_value
from reconstruct.runtime.progress import report_if_slow
from simbridge.datasets import layout, tables, video
from simbridge.datasets.layout import (
    IMAGE_DTYPES,
    INDEX_FEATURES,
    LEROBOT_VERSION,
    Feature,
    make_damage_error,
)

PLACEHOLDER_PATTERN = re.compile(r"\{(video_key|(chunk_index|file_index)(:0?\dd)?)\}")


@dataclass(frozen=True)
class _EpisodeFiles:
    index: int
    length: int
    data: Path
    videos: dict[str, Path]
    starts: dict[str, float]  # The episode's start time in each video, in seconds.


@dataclass(frozen=True)
class Dataset:
    """An opened LeRobot data set. `about` is None and `records` is empty unless simbridge wrote it."""

    folder: Path
    fps: float
    robot_type: str | None
    features: dict[str, Feature]
    about: dict[str, Any] | None
    records: list[dict[str, Any]] = field(repr=False)
    _episodes: list[_EpisodeFiles] = field(repr=False)

    @property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self._episodes]

    def compute_digest(self) -> str:
        """Hash every episode's contents. Copying or moving the data set does not change the result."""
        files = list(dict.fromkeys(path for e in self._episodes for path in (e.data, *e.videos.values())))
        with report_if_slow(f"Hashing {self.folder.name}") as activity:
            contents = [hash_file(path) for path in activity.count(files, len(files))]
        spans = [(episode.index, episode.length, episode.starts) for episode in self._episodes]
        return hash_value([self.fps, spans, contents])

    def episodes(self, keys: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
        """Return an iterator over the episodes, each with a (T, *shape) array for every key in `keys`."""
        for key in keys:
            if key not in self.features:
                raise unknown_name_error(f"feature of {self.folder}", key, self.features)
            if self.features[key].is_image and self.features[key].shape[2] != 3:
                raise InputError(f"{key} in {self.folder} is not in color. Only RGB images can be read.")
        videos = [key for key in keys if self.features[key].dtype == "video"]
        columns = {key: self.features[key] for key in keys if key not in videos}
        # Report a missing file now, before time is spent on decoding the others.
        files = {episode.data for episode in self._episodes}
        for path in sorted(files | {episode.videos[key] for episode in self._episodes for key in videos}):
            layout.check_present(path)
        streams = zip(self._read_columns(columns), *map(self._read_video, videos), strict=True)
        merged = (rows | dict(zip(videos, clips, strict=True)) for rows, *clips in streams)
        return ({key: episode[key] for key in keys} for episode in merged)

    def _read_columns(self, columns: Mapping[str, Feature]) -> Iterator[Any]:
        for path, run in groupby(self._episodes, key=lambda episode: episode.data):
            yield from tables.read_data(path, {episode.index: episode.length for episode in run}, columns)

    def _read_video(self, key: str) -> Iterator[Any]:
        for path, run in groupby(self._episodes, key=lambda episode: episode.videos[key]):
            spans = [(episode.starts[key], episode.length) for episode in run]
            yield from video.decode_spans(path, spans, self.features[key].shape, self.fps)


def read_dataset(folder: Path) -> Dataset:
    path = folder / layout.INFO_PATH
    about = layout.read_description(folder)["about"] if (folder / layout.DESCRIPTION_PATH).exists() else None
    if not path.exists():
        if about is not None:
            raise InputError(
                f"{folder} is not finished: it has no {layout.INFO_PATH}. "
                "If nothing is writing to it, run the same `simbridge collect` again."
            )
        raise InputError(f"{folder} is not a LeRobot data set: it has no {layout.INFO_PATH}.")
    with layout.report_damage(path):
        info = json.loads(path.read_bytes())
        _check_format(path, info)
        fps = float(info["fps"])
        total = int(info["total_episodes"])
        if not (math.isfinite(fps) and fps > 0):
            raise make_damage_error(path, f"fps is {fps}")
        features = {
            key: _parse_feature(entry) for key, entry in info["features"].items() if key not in INDEX_FEATURES
        }
        videos = [key for key, feature in features.items() if feature.dtype == "video"]
        templates = {"data": _parse_path_template(path, info["data_path"])}
        templates |= {f"videos/{key}": _parse_path_template(path, info["video_path"], key) for key in videos}
    episodes = _read_episodes(folder, templates, videos)
    if len(episodes) != total:
        raise InputError(
            f"{path} counts {total} episodes, but {folder / 'meta/episodes'} lists {len(episodes)}. "
            "Copy the whole data set."
        )
    records = [] if about is None else layout.read_records(folder)
    if about is not None and len(records) != total:
        raise make_damage_error(folder / layout.JOURNAL_PATH, f"it lists {len(records)} of {total} episodes")
    return Dataset(folder, fps, info.get("robot_type"), features, about, records, episodes)


def _check_format(path: Path, info: Mapping[str, Any]) -> None:
    version = str(info["codebase_version"])
    if version.startswith("v2."):
        raise InputError(
            f"{path} is of LeRobot's format {version}. "
            f"Convert it to {LEROBOT_VERSION} with LeRobot's script convert_dataset_v21_to_v30."
        )
    if not version.startswith("v3."):
        raise InputError(f"{path} is of LeRobot's format {version}, and simbridge reads {LEROBOT_VERSION}.")
    if (storage := info.get("storage_format")) not in (None, "lerobot", "parquet"):
        raise InputError(f"{path} has the storage_format {storage!r}. simbridge reads Parquet with MP4.")


def _parse_feature(entry: Mapping[str, Any]) -> Feature:
    dtype = str(entry["dtype"])
    shape = tuple(map(int, entry["shape"]))
    names = _flatten_names(entry.get("names"))
    if dtype not in IMAGE_DTYPES:
        return Feature(dtype, shape, names or None)
    if len(shape) != 3:
        raise ValueError(f"an image has the shape {shape}")
    # Axis names can be missing or wrong, so they decide the channel order only if the sizes are ambiguous.
    named_first = bool(names) and names[0].startswith("channel")
    if shape[0] in (1, 3) and (shape[2] not in (1, 3) or named_first):
        shape = (*shape[1:], shape[0])
    return Feature(dtype, shape)


def _flatten_names(names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        # The dict holds either groups of names, or each name with its position.
        by_position = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if by_position else list(names.values())
    if isinstance(names, list):
        return tuple(name for part in names for name in _flatten_names(part))
    return () if names is None else (str(names),)


def _parse_path_template(info: Path, template: str, video_key: str = "") -> str:
    """Fill in the video key of a path template, and check that its paths stay inside the data set."""
    filled = template.replace("{video_key}", video_key)
    plain = PLACEHOLDER_PATTERN.sub("0", filled)
    if "{" in plain or "}" in plain or "{video_key}" in filled or "\0" in plain:
        raise make_damage_error(info, f"{filled!r} is not a pattern for paths")
    # Symbolic links are not resolved, because Hugging Face's cache consists of links that lead outside.
    if Path(plain).is_absolute() or ".." in Path(plain).parts:
        raise InputError(f"{info} names the path {filled!r}, which leaves the data set. Make it relative.")
    return filled


def _read_episodes(folder: Path, templates: Mapping[str, str], videos: Sequence[str]) -> list[_EpisodeFiles]:
    def find_file(row: Mapping[str, Any], part: str) -> Path:
        location = {name: int(row[f"{part}/{name}"]) for name in ("chunk_index", "file_index")}
        return folder / templates[part].format(**location)

    episodes = []
    for path in layout.list_episode_tables(folder):
        with layout.report_damage(path), tables.open_parquet(path) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            for row in file.read(columns, use_threads=False).to_pylist():
                if row["length"] < 1:
                    raise make_damage_error(path, f"episode {row['episode_index']} has no frames")
                files = {key: find_file(row, f"videos/{key}") for key in videos}
                starts = {key: float(row[f"videos/{key}/from_timestamp"]) for key in videos}
                index, length = int(row["episode_index"]), int(row["length"])
                episodes.append(_EpisodeFiles(index, length, find_file(row, "data"), files, starts))
    return sorted(episodes, key=lambda episode: episode.index)
