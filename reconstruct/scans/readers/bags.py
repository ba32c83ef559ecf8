"""The messages of a ROS 1 bag, a ROS 2 bag or an MCAP file, read without ROS."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

from reconstruct.core.errors import InputError
from reconstruct.scans.archives import TemporaryFolder
from reconstruct.scans.files import has_magic_bytes, list_folder
from reconstruct.scans.limits import MAX_IMAGE_PIXELS

ROS1_MAGIC = b"#ROSBAG V2"
# The library knows a file by its suffix.
SUFFIX_BY_MAGIC = {ROS1_MAGIC: ".bag", b"\x89MCAP": ".mcap", b"SQLite format 3": ".db3"}
# RealSense's library ends each image with its depth unit, which the definition in the file leaves out.
UNDECLARED_BYTES = 4
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MAX_MESSAGE_BYTES = 4 * MAX_IMAGE_PIXELS


class MessageAddress(NamedTuple):
    """Where a message is. `turn` counts earlier ones that have the same topic and time."""

    part: int
    topic: str
    nanoseconds: int
    repeat: int


def is_bag(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() != ".db" and has_magic_bytes(path, *SUFFIX_BY_MAGIC)
    files = list_folder(path)
    return "metadata.yaml" in files and any(".db3" in name or ".mcap" in name for name in files)


def decompress_zstd(data: bytes) -> bytes:
    """Unpack up to the size of the largest image. Raises `ValueError` if the data is damaged."""
    from backports import zstd

    try:
        return zstd.ZstdDecompressor().decompress(data, MAX_MESSAGE_BYTES)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from error


class Bag:
    """It stays open, so that images are read when they are needed."""

    def __init__(self, path: Path) -> None:
        from rosbags import rosbag1, rosbag2
        from rosbags.typesys import Stores, get_types_from_msg, get_typestore

        self.path, self._lock, self._scratch = path, RLock(), TemporaryFolder()
        self._ros1 = has_magic_bytes(path, ROS1_MAGIC)
        self._types = get_typestore(Stores.ROS1_NOETIC if self._ros1 else Stores.LATEST)
        for name in ("tf/msg/tfMessage", "tf2_msgs/msg/TFMessage"):
            if name not in self._types.types:
                self._types.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
        opened = ExitStack()
        weakref.finalize(self, opened.close)
        with self._translate_errors():
            kind = rosbag1.Reader if self._ros1 else rosbag2.Reader
            self._parts: list[Any] = [opened.enter_context(kind(part)) for part in self._list_storage_files()]
        # The type of each topic that has messages, such as "Image".
        self.topics: dict[str, str] = {
            connection.topic: connection.msgtype.rpartition("/")[2]
            for part in self._parts
            for connection in part.connections
            if connection.msgcount
        }

    def messages(self, topics: Collection[str]) -> Iterator[tuple[MessageAddress, Any]]:
        """A message that cannot be decoded is None."""
        for number, part in enumerate(self._parts):
            last: dict[str, MessageAddress] = {}
            if connections := [connection for connection in part.connections if connection.topic in topics]:
                with self._translate_errors():
                    for connection, time, data in part.messages(connections):
                        place = MessageAddress(number, connection.topic, time, 0)
                        if (before := last.get(place.topic)) and before.nanoseconds == time:
                            place = place._replace(repeat=before.repeat + 1)
                        last[place.topic] = place
                        yield place, self._deserialize(data, connection.msgtype)

    def read_first(self, topic: str) -> Any:
        return next((message for _, message in self.messages([topic]) if message is not None), None)

    def read_message(self, place: MessageAddress) -> Any:
        part = self._parts[place.part]
        connections = [connection for connection in part.connections if connection.topic == place.topic]
        with self._lock, self._translate_errors():
            found = part.messages(connections, place.nanoseconds, place.nanoseconds + 1)
            connection, _, data = list(islice(found, place.repeat + 1))[place.repeat]
            found.close()
        return self._deserialize(data, connection.msgtype)

    def _list_storage_files(self) -> list[Path]:
        """Links to the files, named as the library wants. Only the index says how a bag is compressed."""
        files = list(list_folder(self.path).values()) if self.path.is_dir() else [self.path]
        if any(file.suffix == ".zstd" for file in files) or self._is_compressed():
            return [self.path]
        links: list[Path] = []
        for file in files:
            for suffix in (
                suffix for magic, suffix in SUFFIX_BY_MAGIC.items() if has_magic_bytes(file, magic)
            ):
                links.append(self._scratch.folder / f"{len(links)}{suffix}")
                links[-1].symlink_to(file.resolve())
        if not links:
            raise ValueError("no file in it begins as a bag does")
        return links

    def _is_compressed(self) -> bool:
        index = list_folder(self.path).get("metadata.yaml")
        return index is not None and b"compression_format: zstd" in index.read_bytes().replace(b'"', b"")

    def _deserialize(self, data: bytes, kind: str) -> Any:
        decode = self._types.deserialize_ros1 if self._ros1 else self._types.deserialize_cdr
        if data[: len(ZSTD_MAGIC)] == ZSTD_MAGIC:  # RealSense's library compresses each message on its own.
            try:
                data = decompress_zstd(data)
            except ValueError:
                return None
        for length in (len(data), len(data) - UNDECLARED_BYTES):
            try:
                return decode(memoryview(data)[:length], kind)
            except Exception:  # As in `_reading`.
                continue
        return None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Damage is met with errors of every kind, assertions among them.
            repair = "rosbag reindex" if self._ros1 else "ros2 bag reindex` or `mcap recover"
            detail = str(error).replace(str(self._scratch.folder), "").rstrip(".") or type(error).__name__
            raise InputError(
                f"{self.path} is cut short or damaged ({detail}). Copy it again, or mend it with `{repair}`."
            ) from error
