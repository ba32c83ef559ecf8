"""Pack single episodes into LeRobot's multi-episode files, and compute their normalization statistics.

Neither Parquet nor MP4 can be read until it is closed, so each episode is first written to its own folder
under unpacked/. Consecutive episodes then become a pack: one data file, one video per camera and one episode
table. The table is written last, so a pack without one is incomplete and is written again.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from simbridge.core.video import round_frame_rate
from simbridge.datasets import layout, tables, video
from simbridge.datasets.layout import INDEX_FEATURES, Feature

MAX_PACK_MB = 100
# LeRobot looks a frame up by a float32 timestamp with a tolerance of 0.1 ms, which fails in a long file.
MAX_PACK_DURATION_S = 500

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
STATISTICS = ("min", "max", "mean", "std", *QUANTILES, "count")
# Images and 2D arrays are subsampled. The error of the mean is then about 1% of the standard deviation.
MAX_STATISTIC_SAMPLES = 8192
# A 2D array up to this wide is a point cloud, with statistics per column. A wider one is a map, like depth.
MAX_POINT_COORDINATES = 9


@dataclass(frozen=True)
class Packer:
    """Writes episodes to temporary folders, and combines them into LeRobot's files."""

    folder: Path
    fps: float
    robot_type: str
    features: Mapping[str, Feature]

    @property
    def columns(self) -> dict[str, Feature]:
        return {**self.features, **INDEX_FEATURES}

    @property
    def videos(self) -> list[str]:
        return [key for key, feature in self.features.items() if feature.dtype == "video"]

    def get_episode_folder(self, episode: int) -> Path:
        return self.folder / layout.UNPACKED_FOLDER / f"episode-{episode:06d}"

    def write_episode(self, episode: int, frames: Mapping[str, np.ndarray], task: str) -> None:
        """Write an episode to its own folder. `frames` must include the index columns."""
        folder = self.get_episode_folder(episode)
        folder.mkdir(parents=True)
        for key in self.videos:
            video.encode_clip(folder / f"{key}.clip", frames[key])
        table = tables.to_table(frames, self.columns)
        with pa.ipc.new_file(str(folder / "frames.arrow"), table.schema) as file:
            file.write_table(table)
        row = {
            "episode_index": episode,
            "tasks": [task],
            "length": len(table),
            "dataset_from_index": frames["index"][0].item(),
            "dataset_to_index": frames["index"][-1].item() + 1,
        }
        for key, feature in self.columns.items():
            statistics = compute_statistics(frames[key], feature)
            row |= {f"stats/{key}/{name}": value for name, value in statistics.items()}
        (folder / "row.json").write_text(json.dumps(row))

    def read_episode_row(self, episode: int) -> dict[str, Any]:
        path = self.get_episode_folder(episode) / "row.json"
        with layout.report_damage(path):
            return json.loads(path.read_bytes())

    def measure_episode_bytes(self, episode: int) -> int:
        return sum(path.stat().st_size for path in self.get_episode_folder(episode).iterdir())

    def pack(self, number: int, episodes: Sequence[int]) -> None:
        location = _locate_pack(number)
        with layout.write_atomically(self.folder / layout.DATA_PATH.format(**location)) as draft:
            tables.write_data(draft, map(self._read_frames, episodes), self.columns)
        for key in self.videos:
            movie = self.folder / layout.UNPACKED_FOLDER / "joined.mp4"  # OpenCV needs this suffix.
            clips = [self.get_episode_folder(episode) / f"{key}.clip" for episode in episodes]
            video.join_clips(movie, clips, self.fps)
            path = self.folder / layout.VIDEO_PATH.format(video_key=key, **location)
            with layout.write_atomically(path) as draft:
                shutil.move(movie, draft)
        rows = [self.read_episode_row(episode) for episode in episodes]
        first = rows[0]["dataset_from_index"]
        rate = round_frame_rate(self.fps)
        for row in rows:
            for part in ["data", "meta/episodes", *(f"videos/{key}" for key in self.videos)]:
                row |= {f"{part}/{name}": index for name, index in location.items()}
            for key in self.videos:
                row[f"videos/{key}/from_timestamp"] = float((row["dataset_from_index"] - first) / rate)
                row[f"videos/{key}/to_timestamp"] = float((row["dataset_to_index"] - first) / rate)
        with layout.write_atomically(self.folder / layout.EPISODES_PATH.format(**location)) as draft:
            pq.write_table(pa.Table.from_pylist(rows), draft, compression="zstd", write_page_checksum=True)
        shutil.rmtree(self.folder / layout.UNPACKED_FOLDER)

    def _read_frames(self, episode: int) -> pa.Table:
        path = self.get_episode_folder(episode) / "frames.arrow"
        with layout.report_damage(path):
            return pa.ipc.open_file(path.read_bytes()).read_all()

    def finish(self, packs: int, episodes: int, frames: int, tasks: Sequence[str]) -> None:
        """Write the metadata of the data set. info.json is written last, and marks it as complete."""
        with layout.write_atomically(self.folder / layout.TASKS_PATH) as draft:
            tables.write_tasks(draft, tasks)
        layout.write_json(self.folder / layout.STATS_PATH, self._compute_dataset_statistics(packs))
        info = {
            "codebase_version": layout.LEROBOT_VERSION,
            "robot_type": self.robot_type,
            "total_episodes": episodes,
            "total_frames": frames,
            "total_tasks": len(tasks),
            "chunks_size": layout.FILES_PER_CHUNK,
            "data_files_size_in_mb": MAX_PACK_MB,
            "video_files_size_in_mb": MAX_PACK_MB,
            "fps": self.fps,
            "splits": {"train": f"0:{episodes}"},
            "data_path": layout.DATA_PATH,
            "video_path": layout.VIDEO_PATH if self.videos else None,
            "features": {key: self._describe_feature(feature) for key, feature in self.columns.items()},
        }
        layout.write_json(self.folder / layout.INFO_PATH, info)

    def _describe_feature(self, feature: Feature) -> dict[str, Any]:
        # LeRobot learns the order of an image's axes from their names.
        names = ("height", "width", "channels") if feature.is_image else feature.names
        entry: dict[str, Any] = {"dtype": feature.dtype, "shape": feature.shape, "names": names}
        if feature.dtype == "video":
            entry["info"] = video.describe_video(feature.shape, self.fps)
        return entry

    def _compute_dataset_statistics(self, packs: int) -> dict[str, Any]:
        # Vectors are small, so they are read again for exact quantiles. Some policies scale actions by them.
        vectors = [key for key, feature in self.columns.items() if len(feature.shape) == 1]
        others = [f"stats/{key}/{name}" for key in self.columns if key not in vectors for name in STATISTICS]
        frames = self._read_packs(layout.DATA_PATH, packs, vectors)
        rows = self._read_packs(layout.EPISODES_PATH, packs, others)
        return {
            key: compute_statistics(tables.to_array(frames[key], feature), feature)
            if key in vectors
            else pool_statistics({name: rows[f"stats/{key}/{name}"].to_pylist() for name in STATISTICS})
            for key, feature in self.columns.items()
        }

    def _read_packs(self, template: str, packs: int, columns: list[str]) -> pa.Table:
        parts = []
        for number in range(packs):
            path = self.folder / template.format(**_locate_pack(number))
            with layout.report_damage(path), tables.open_parquet(path) as file:
                parts.append(file.read(columns, use_threads=False).select(columns))
        return pa.concat_tables(parts)

    def check_packs(self, packs: int) -> None:
        for location in map(_locate_pack, range(packs)):
            for template in (layout.EPISODES_PATH, layout.DATA_PATH):
                layout.check_present(self.folder / template.format(**location))
            for key in self.videos:
                layout.check_present(self.folder / layout.VIDEO_PATH.format(video_key=key, **location))


def _locate_pack(pack: int) -> dict[str, int]:
    chunk, file = divmod(pack, layout.FILES_PER_CHUNK)
    return {"chunk_index": chunk, "file_index": file}


def compute_statistics(values: np.ndarray, feature: Feature) -> dict[str, Any]:
    """Return statistics of (T, *shape) values: per entry of the last axis, or one set for a depth map."""
    is_map = len(feature.shape) == 2 and feature.shape[1] > MAX_POINT_COORDINATES
    rows = values.reshape(-1, 1 if is_map else feature.shape[-1])
    if len(feature.shape) > 1 and len(rows) > MAX_STATISTIC_SAMPLES:
        rows = rows[np.random.default_rng(0).integers(len(rows), size=MAX_STATISTIC_SAMPLES)]
    table = _summarize_columns(rows.astype(np.float64))
    if feature.is_image:
        table = table[..., None, None] / 255
    return dict(zip(STATISTICS, [*table.tolist(), [len(values)]], strict=True))


def _summarize_columns(rows: np.ndarray) -> np.ndarray:
    """Return a (statistics, columns) array of each column's statistics, ignoring NaN and infinity."""
    if np.isfinite(rows).all():
        quantiles = np.quantile(rows, list(QUANTILES.values()), axis=0)
        return np.vstack([rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0), rows.std(axis=0), quantiles])
    columns = [column[np.isfinite(column)] for column in rows.T]
    columns = [column[:, None] if column.size else np.zeros((1, 1)) for column in columns]
    return np.hstack([_summarize_columns(column) for column in columns])


def pool_statistics(episodes: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Combine the statistics of single episodes. Quantiles are averaged, as in LeRobot."""
    per_episode = {name: np.array(episodes[name]) for name in STATISTICS}

    def average(values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=per_episode["count"][:, 0])

    mean = average(per_episode["mean"])
    pooled = {
        "min": per_episode["min"].min(axis=0),
        "max": per_episode["max"].max(axis=0),
        "mean": mean,
        "std": np.sqrt(average(per_episode["std"] ** 2 + (per_episode["mean"] - mean) ** 2)),
        **{name: average(per_episode[name]) for name in QUANTILES},
        "count": per_episode["count"].sum(axis=0),
    }
    return {name: value.tolist() for name, value in pooled.items()}
