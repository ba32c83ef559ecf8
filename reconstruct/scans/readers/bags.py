"""Read messages, images and calibrations from a ROS 1 bag, a ROS 2 bag or an MCAP file, without ROS."""

import io
import re
import struct
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from threading import RLock
from types import SimpleNamespace
from typing import Any, NamedTuple

import cv2
import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.calibration import Calibration, make_calibration, make_lens
from reconstruct.scans.files import TemporaryFolder, has_magic_bytes, list_folder
from reconstruct.scans.images import DAMAGED, BrokenFrameError, FrameImages, Size, check_size, decode_image
from reconstruct.scans.limits import MAX_IMAGE_PIXELS, check_frame_count
from reconstruct.scans.listing import Listing
from reconstruct.scans.timeline import associate_timestamps, make_valid_pose

ROS1_MAGIC = b"#ROSBAG V2"
# `rosbags` identifies a file's type by its suffix.
SUFFIX_BY_MAGIC = {ROS1_MAGIC: ".bag", b"\x89MCAP": ".mcap", b"SQLite format 3": ".db3"}
# RealSense's library ends each image with its depth unit, which the definition in the file leaves out.
UNDECLARED_BYTES = 4
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MAX_MESSAGE_BYTES = 4 * MAX_IMAGE_PIXELS

# For each encoding: the type of a value, the values in a pixel, and OpenCV's conversion to RGB.
ENCODINGS: dict[str, tuple[str, int, int | None]] = {
    **dict.fromkeys(("16uc1", "mono16", "z16", "y16"), ("u2", 1, None)),
    **dict.fromkeys(("mono8", "8uc1", "y8"), ("u1", 1, None)),
    **dict.fromkeys(("bgr8", "8uc3"), ("u1", 3, cv2.COLOR_BGR2RGB)),
    **dict.fromkeys(("bgra8", "8uc4"), ("u1", 4, cv2.COLOR_BGRA2RGB)),
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, cv2.COLOR_YUV2RGB_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, cv2.COLOR_YUV2RGB_YUY2)),
    "32fc1": ("f4", 1, None),
    "rgb8": ("u1", 3, None),
    "rgba8": ("u1", 4, None),
    "rgb16": ("u2", 3, None),
    "bgr16": ("u2", 3, cv2.COLOR_BGR2RGB),
    "bayer_rggb8": ("u1", 1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr8": ("u1", 1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg8": ("u1", 1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg8": ("u1", 1, cv2.COLOR_BayerGRBG2RGB),
}
DEPTH_HEADER_BYTES = 12  # In compressed depth, this header precedes the PNG.


class MessageAddress(NamedTuple):
    """A message's location in a bag. `repeat` counts earlier messages with the same topic and time."""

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
    """Decompress zstd data, up to MAX_MESSAGE_BYTES. Raise `ValueError` if the data is damaged."""
    from backports import zstd

    try:
        return zstd.ZstdDecompressor().decompress(data, MAX_MESSAGE_BYTES)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from error


class Bag:
    """An open ROS bag or MCAP file, from which messages are read on demand."""

    def __init__(self, path: Path) -> None:
        from rosbags import rosbag1, rosbag2
        from rosbags.typesys import Stores, get_types_from_msg, get_typestore

        self.path = path
        self._lock = RLock()
        self._scratch = TemporaryFolder()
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
        """Yield the address and content of each message on the topics. An undecodable message is None."""
        for number, part in enumerate(self._parts):
            last: dict[str, MessageAddress] = {}
            if connections := [connection for connection in part.connections if connection.topic in topics]:
                with self._translate_errors():
                    for connection, time, data in part.messages(connections):
                        address = MessageAddress(number, connection.topic, time, 0)
                        if (before := last.get(address.topic)) and before.nanoseconds == time:
                            address = address._replace(repeat=before.repeat + 1)
                        last[address.topic] = address
                        yield address, self._deserialize(data, connection.msgtype)

    def read_first(self, topic: str) -> Any:
        return next((message for _, message in self.messages([topic]) if message is not None), None)

    def read_message(self, address: MessageAddress) -> Any:
        part = self._parts[address.part]
        connections = [connection for connection in part.connections if connection.topic == address.topic]
        with self._lock, self._translate_errors():
            messages = part.messages(connections, address.nanoseconds, address.nanoseconds + 1)
            connection, _, data = list(islice(messages, address.repeat + 1))[address.repeat]
            messages.close()
        return self._deserialize(data, connection.msgtype)

    def _list_storage_files(self) -> list[Path]:
        """Return the paths for `rosbags` to open: symlinks with suffixes it knows, or a compressed bag."""
        files = list(list_folder(self.path).values()) if self.path.is_dir() else [self.path]
        if any(file.suffix == ".zstd" for file in files) or self._is_compressed():
            return [self.path]
        links: list[Path] = []
        for file in files:
            for magic, suffix in SUFFIX_BY_MAGIC.items():
                if has_magic_bytes(file, magic):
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
            except Exception:  # A damaged message raises many types of error.
                continue
        return None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # A damaged bag raises many types of error, including assertions.
            repair = "rosbag reindex" if self._ros1 else "ros2 bag reindex` or `mcap recover"
            detail = str(error).replace(str(self._scratch.folder), "").rstrip(".") or type(error).__name__
            raise InputError(
                f"{self.path} is cut short or damaged ({detail}). Copy it again, or mend it with `{repair}`."
            ) from error


@dataclass(frozen=True, slots=True)
class BagImage:
    bag: Bag
    address: MessageAddress

    @property
    def path(self) -> Path:
        return self.bag.path

    def pixels(self) -> np.ndarray:
        message = self.bag.read_message(self.address)
        try:
            decode = _decode_raw_image if hasattr(message, "encoding") else _decode_compressed_image
            return decode(message, self.path)
        except BrokenFrameError:
            raise
        except (AttributeError, ValueError, struct.error, cv2.error) as error:
            raise BrokenFrameError(
                self.path, f"has a message on {self.address.topic} that {DAMAGED}"
            ) from error

    def read_size(self) -> Size:
        height, width = self.pixels().shape[:2]
        return width, height


class StampedImage(NamedTuple):
    address: MessageAddress
    stamp: float  # In seconds, from the message's header or else the time of recording.
    frame: str


def get_stamp_seconds(message: Any, address: MessageAddress) -> float:
    stamp = message.header.stamp
    return float(stamp.sec + stamp.nanosec / 1e9 or address.nanoseconds / 1e9)


def get_encoding(message: Any) -> str:
    return str(getattr(message, "encoding", None) or getattr(message, "format", "")).lower()


def parse_transform(message: Any) -> np.ndarray | None:
    return None if message is None else make_valid_pose(*np.split(flatten_transform(message), [3]))


def flatten_transform(transform: Any) -> np.ndarray:
    t, q = transform.translation, transform.rotation
    return np.array([t.x, t.y, t.z, q.x, q.y, q.z, q.w])


def parse_camera_info(info: Any, source: Path, *, rectified: bool = False) -> Calibration | None:
    """Parse a `CameraInfo` message. Its matrix fields are upper case in ROS 1 and lower case in ROS 2."""
    if info is None:
        return None
    matrix, projection, distortion = (np.array(getattr(info, n, getattr(info, n.upper(), ()))) for n in "kpd")
    size = (info.width, info.height)
    if rectified and (camera := make_calibration(projection.reshape(3, 4)[:, :3], source, size)):
        return camera
    lens = None if rectified else make_lens(info.distortion_model, distortion)
    return make_calibration(matrix.reshape(3, 3), source, size, lens)


def pair_image_streams(
    bag: Bag, depth_topic: str, color_topic: str, listing: Listing
) -> list[tuple[StampedImage, StampedImage | None]]:
    """Return the depth images in time order, each with the color image taken at the same time, if any."""
    streams: dict[str, list[StampedImage]] = {depth_topic: [], color_topic: []}
    for address, message in bag.messages(streams):
        if message is None:
            listing.skip(bag.path, f"has a message on {address.topic} that is damaged")
        else:
            stamp = get_stamp_seconds(message, address)
            streams[address.topic].append(StampedImage(address, stamp, message.header.frame_id.strip("/")))
            check_frame_count(len(streams[address.topic]), bag.path)
    depths, colors = sorted(streams[depth_topic], key=lambda image: image.stamp), streams[color_topic]

    def pair_by(
        clock: Callable[[StampedImage], float],
    ) -> tuple[list[StampedImage | None], list[BuildWarning]]:
        by_time = {clock(image): image for image in colors}
        warnings = list[BuildWarning]()
        partners = associate_timestamps([clock(image) for image in depths], list(by_time), warnings)
        return [by_time.get(partners.get(clock(image), np.nan)) for image in depths], warnings

    # Two cameras may stamp their images from clocks that have nothing in common.
    stamped = pair_by(lambda image: image.stamp)
    recorded = pair_by(lambda image: image.address.nanoseconds / 1e9)
    counts = [len(depths) - partners.count(None) for partners, _ in (stamped, recorded)]
    partners, warnings = stamped if 2 * counts[0] >= counts[1] else recorded
    listing.warnings += warnings
    return list(zip(depths, partners, strict=True))


def make_bag_images(
    bag: Bag, depth: StampedImage, color: StampedImage | None, depth_unit: float | None = None
) -> FrameImages:
    photo = color and BagImage(bag, color.address)
    return FrameImages(BagImage(bag, depth.address), photo, depth_unit=depth_unit)


def _decode_raw_image(message: Any, path: Path) -> np.ndarray:
    if get_encoding(message) not in ENCODINGS:
        raise BrokenFrameError(path, f"has images in the encoding {message.encoding!r}, which cannot be read")
    kind, channels, conversion = ENCODINGS[get_encoding(message)]
    width, height = check_size((message.width, message.height), path)
    dtype = np.dtype(kind).newbyteorder(">" if message.is_bigendian else "<")
    rows = message.data.reshape(height, -1)[:, : width * channels * dtype.itemsize]
    values = np.ascontiguousarray(rows).view(dtype).astype(kind).reshape(height, width, channels)
    if conversion is not None:
        return cv2.cvtColor(values, conversion)
    return values.squeeze(2) if channels == 1 else values


def _decode_compressed_image(message: Any, path: Path) -> np.ndarray:
    data, encoding = message.data.tobytes(), get_encoding(message)
    if match := re.match(r"(\w+); zstd; (\d+)x(\d+)", encoding):  # RealSense's lossless fallback from PNG.
        pixels = np.frombuffer(decompress_zstd(data), np.uint8)
        width, height = int(match[2]), int(match[3])
        raw = SimpleNamespace(encoding=match[1], width=width, height=height, is_bigendian=0, data=pixels)
        return _decode_raw_image(raw, path)
    if "compresseddepth" not in encoding:
        return decode_image(io.BytesIO(data), path)
    if "rvl" in encoding:
        raise BrokenFrameError(path, "has depth compressed as RVL, which cannot be read (record it as PNG)")
    values = decode_image(io.BytesIO(data[DEPTH_HEADER_BYTES:]), path)
    if not encoding.startswith("32fc1"):
        return values
    gain, offset = struct.unpack_from("<ff", data, 4)  # Floats are stored as whole steps of inverse depth.
    with np.errstate(all="ignore"):
        return np.where(values > 0, gain / (values - np.float32(offset)), 0).astype(np.float32)
