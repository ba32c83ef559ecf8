"""The features and the files of a LeRobot data set, and the errors that a damaged file raises."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from reconstruct.core.errors import InputError, check_version

LEROBOT_VERSION = "v3.0"
FILES_PER_CHUNK = 1000

INFO_PATH = "meta/info.json"
STATS_PATH = "meta/stats.json"
TASKS_PATH = "meta/tasks.parquet"
EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"

# simbridge adds these files, and LeRobot ignores them.
FORMAT_VERSION = 1
DESCRIPTION_PATH = "meta/simbridge.json"
JOURNAL_PATH = "meta/simbridge_episodes.jsonl"
UNPACKED_FOLDER = "unpacked"
DIGEST_SUFFIX = "_digest"  # A description's key with this suffix identifies the version of an input.

IMAGE_DTYPES = ("video", "image")
DTYPES = (*IMAGE_DTYPES, "float32", "int64", "bool")


@dataclass(frozen=True)
class Feature:
    """The type of a column. A "video" or "image" frame is (H, W, 3) uint8, and other dtypes are NumPy's."""

    dtype: str
    shape: tuple[int, ...]
    names: tuple[str, ...] | None = None

    @property
    def is_image(self) -> bool:
        return self.dtype in IMAGE_DTYPES


# LeRobot requires these columns in every data set.
INDEX_FEATURES = {
    "timestamp": Feature("float32", (1,)),
    "frame_index": Feature("int64", (1,)),
    "episode_index": Feature("int64", (1,)),
    "index": Feature("int64", (1,)),
    "task_index": Feature("int64", (1,)),
}


def check_features(features: Mapping[str, Feature]) -> None:
    if not features:
        raise InputError("A data set needs at least one feature.")
    for key, feature in features.items():
        dtype, shape = feature.dtype, feature.shape
        if key in INDEX_FEATURES or key == "task":
            raise InputError(f"LeRobot keeps the name {key!r} for itself. Give the feature another.")
        if not re.fullmatch(r"\w[\w. -]*", key):
            raise InputError(
                f"{key!r} cannot name a feature, because it may become a folder's name. "
                "Use letters, digits, '_', '-' and '.'."
            )
        if dtype not in DTYPES:
            raise InputError(f"{key} has the dtype {dtype!r}. Choose from: {', '.join(DTYPES)}.")
        if feature.is_image and (len(shape) != 3 or shape[2] != 3 or min(shape) < 1):
            raise InputError(f"{key} has the shape {shape}, but an image needs (height, width, 3).")
        if not feature.is_image and (len(shape) not in (1, 2) or min(shape) < 1):
            raise InputError(f"{key} has the shape {shape}, but numbers need one or two sizes above 0.")


def make_damage_error(path: Path, reason: object) -> InputError:
    return InputError(f"{path} is damaged: {str(reason).rstrip('.')}. Copy or collect the data set again.")


def check_present(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Copy the whole data set.") from error
    if start.startswith(b"version ") and b"git-lfs" in start:
        raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull` in the data set's folder.")


@contextmanager
def report_damage(path: Path) -> Iterator[None]:
    """Turn any error from parsing `path` into an `InputError` that names the file."""
    check_present(path)
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise make_damage_error(path, f"it lacks {error}") from error
    except (OSError, ValueError, TypeError, AttributeError, IndexError, pa.ArrowException) as error:
        raise make_damage_error(path, str(error).partition("\n")[0]) from error


def list_episode_tables(folder: Path) -> list[Path]:
    # File numbers can exceed three digits, so shorter names sort first.
    return sorted(folder.glob("meta/episodes/*/*.parquet"), key=lambda path: (len(str(path)), path))


def make_draft_path(path: Path) -> Path:
    return path.with_name(path.name + ".draft")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    yield make_draft_path(path)
    make_draft_path(path).replace(path)


def write_json(path: Path, content: Any) -> None:
    with write_atomically(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION_PATH
    with report_damage(path):
        content = json.loads(path.read_bytes())
        check_version(path, content["format_version"], FORMAT_VERSION)
        return {
            "fps": content["fps"],
            "robot_type": content["robot_type"],
            "features": dict(content["features"]),
            "about": dict(content["about"]),
        }


def read_records(folder: Path) -> list[dict[str, Any]]:
    """Return the journal's record of each episode, and ignore a last line that a crash left incomplete."""
    path = folder / JOURNAL_PATH
    with report_damage(path):
        return [dict(json.loads(line)) for line in path.read_bytes().split(b"\n")[:-1]]


def explain_digest_change(key: str, was_recorded: bool) -> str:
    """Describe a mismatch of the digest under `key`, such as "policy_digest", for an error message."""
    subject = key.removesuffix(DIGEST_SUFFIX)
    return f"the {subject} has changed" if was_recorded else f"the {subject}'s version was not recorded"
