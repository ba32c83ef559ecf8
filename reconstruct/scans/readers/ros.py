"""ROS 1 and ROS 2 bags and MCAP files: `Image` and `CameraInfo` topics, with poses from TF."""

import re
from bisect import bisect_right
from collections.abc import Callable
from os.path import commonprefix
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError, unknown_name
from reconstruct.scans.calibrations import Calibration
from reconstruct.scans.intrinsics import stated
from reconstruct.scans.listing import Entry, Listing
from reconstruct.scans.options import TRACK, ScanOptions
from reconstruct.scans.readers.bag_images import calibration_in, encoding_of, images_of, paired_shots, seconds
from reconstruct.scans.readers.bags import Bag, is_bag
from reconstruct.scans.readers.frame_tree import FrameTree

ALIGNED = "aligned|registered|depth_to_"
NOT_COLOR = r"infra|/ir\d*/|confidence|disparity|mask"

Cameras = Callable[[float], Calibration]  # From a time.

matches = is_bag


def read(path: Path, options: ScanOptions) -> Listing:
    bag, listing = Bag(path), Listing()
    depth_topic, color_topic = _topics(bag, options)
    color_camera, depth_camera = _cameras(bag, color_topic), _cameras(bag, depth_topic)
    if given := stated(options):
        color_camera = color_camera or (lambda _: given)
    color_camera, depth_camera = color_camera or depth_camera, depth_camera or color_camera
    if color_camera is None or depth_camera is None:
        raise InputError(
            f"{path} has no intrinsics (CameraInfo) for {color_topic}. Give them with --intrinsics."
        )
    shots, tree = paired_shots(bag, depth_topic, color_topic, listing), FrameTree(bag)
    frame = next((color.frame for _, color in shots if color), shots[0][0].frame if shots else "")
    if options.world_frame is not None and options.world_frame.strip("/") not in tree.frames():
        raise unknown_name("--world-frame", options.world_frame, tree.frames())
    world = (options.world_frame or tree.lineage(frame)[-1]).strip("/")
    posed, apart = options.poses != TRACK and tree.moves(frame, world), False
    for number, (depth, color) in enumerate(shots):
        color_from_depth = tree.between(frame, depth.frame, depth.stamp)
        apart |= color_from_depth is None
        if color_from_depth is not None and np.allclose(color_from_depth, np.eye(4), atol=1e-6):
            color_from_depth = None
        pose = tree.between(world, frame, depth.stamp) if posed else None
        cameras = (color_camera((color or depth).stamp), depth_camera(depth.stamp))
        entry = Entry(
            images_of(bag, depth, color), *cameras, pose, path, number, depth.stamp, color_from_depth
        )
        listing.entries.append(entry)
    if apart:
        listing.warnings.append(
            f"TF does not join {shots[0][0].frame} to {frame}, so depth and colour are taken to be aligned."
        )
    if posed and all(entry.pose is None for entry in listing.entries):
        listing.warnings.append(f"TF has no pose of {frame} in {world} at any image's time. It is tracked.")
    return listing


def _topics(bag: Bag, options: ScanOptions) -> tuple[str, str]:
    """Those of depth and of colour. Of one camera's, raw and aligned ones are preferred."""
    images = {
        t: encoding_of(bag.first(t)) for t, kind in bag.topics.items() if kind in ("Image", "CompressedImage")
    }
    depths = [
        topic
        for topic, encoding in images.items()
        if re.match("16uc1|32fc1|mono16", encoding) and not re.search(NOT_COLOR, topic.lower())
    ]
    depth = _chosen(bag, "depth", options.depth_topic, images, _preferred(bag, depths, "depth", ALIGNED))
    colors = [topic for topic in images if topic != depth and (topic not in depths or "depth" not in depth)]
    colors = [topic for topic in colors if not re.search(NOT_COLOR, topic.lower())] or colors
    colors = [topic for topic in colors if "depth" not in topic.lower()] or colors
    colors = colors or [topic for topic in depths if "depth" not in topic.lower() and topic != depth]
    kinship = {topic: len(commonprefix([topic.split("/"), depth.split("/")])) for topic in colors}  # noqa: RUF071
    colors = [topic for topic in colors if kinship[topic] == max(kinship.values())]
    return depth, _chosen(
        bag, "color", options.color_topic, images, _preferred(bag, colors, "colou?r|rgb", "rect")
    )


def _preferred(bag: Bag, topics: list[str], *patterns: str) -> list[str]:
    for pattern in patterns:
        topics = [topic for topic in topics if re.search(pattern, topic.lower())] or topics
    return [topic for topic in topics if bag.topics[topic] == "Image"] or topics


def _chosen(bag: Bag, kind: str, given: str | None, images: dict[str, str], likely: list[str]) -> str:
    if given is not None:
        if given not in images:
            raise unknown_name(f"--{kind}-topic", given, images)
        return given
    if len(likely) > 1:
        raise InputError(f"{bag.path} has several {kind} topics: {', '.join(likely)}. Give --{kind}-topic.")
    if not likely:
        found = (
            f"Its images are on {', '.join(images)}: give --{kind}-topic." if images else "It has no images."
        )
        raise InputError(f"{bag.path} has no {kind} topic. {found}")
    return likely[0]


def _cameras(bag: Bag, topic: str) -> Cameras | None:
    """From the `CameraInfo` beside an image topic, or else from one that is in the image's frame."""
    infos = [name for name, kind in bag.topics.items() if kind == "CameraInfo"]
    folder = re.sub(r"/compressed\w*$", "", topic).rpartition("/")[0]
    frame = getattr(getattr(bag.first(topic), "header", None), "frame_id", None)
    beside = [name for name in infos if name.rpartition("/")[0] == folder]
    in_frame = [name for name in infos if (info := bag.first(name)) and info.header.frame_id == frame]
    candidates = [name for name in beside if name in in_frame] or beside or in_frame
    candidates.sort(key=lambda name: -len(commonprefix([name, topic])))  # noqa: RUF071
    times: list[float] = []
    cameras: list[Calibration] = []
    for place, info in bag.messages(candidates[:1]):
        camera = calibration_in(info, bag.path, rectified="rect" in topic.lower())
        if camera and (
            not cameras or camera.lens != cameras[-1].lens or (camera.matrix != cameras[-1].matrix).any()
        ):
            times.append(seconds(info, place))
            cameras.append(camera)
    return (lambda time: cameras[max(bisect_right(times, time) - 1, 0)]) if cameras else None
