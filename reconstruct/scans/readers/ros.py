"""Read ROS bags and MCAP files: `Image` and `CameraInfo` topics, with poses from TF or a topic."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.scans.calibration import Calibration
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.intrinsics import get_user_camera, get_user_depth_camera
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import TRACK, ScanOptions
from reconstruct.scans.readers.bag_poses import MAX_BRIDGED_INTERVALS, TfTree, read_pose_topics
from reconstruct.scans.readers.bags import (
    Bag,
    get_encoding,
    get_stamp_seconds,
    is_bag,
    make_bag_images,
    pair_image_streams,
    parse_camera_info,
)
from reconstruct.scans.timeline import MAX_POSE_GAP_S

ALIGNED = "aligned|registered|depth_to_"
NOT_COLOR = r"infra|/ir\d*/|confidence|disparity|mask"

CalibrationByTime = Callable[[float], Calibration]

matches = is_bag


def read(path: Path, options: ScanOptions) -> Listing:
    bag = Bag(path)
    listing = Listing(convention=ScanConvention(is_depth_unit_stated=True))  # REP 118 defines the unit.
    depth_topic, color_topic = _choose_image_topics(bag, options)
    pairs = pair_image_streams(bag, depth_topic, color_topic, listing)
    tree = TfTree(bag)
    depth_frame, start = (pairs[0][0].frame, pairs[0][0].stamp) if pairs else ("", 0.0)
    frame = next((color.frame for _, color in pairs if color), depth_frame)
    offset = tree.lookup_transform(frame, depth_frame, start)
    color_camera, depth_camera = _choose_cameras(bag, color_topic, depth_topic, offset, options, listing)
    pose_at = None if options.poses == TRACK else _choose_poses(bag, tree, frame, options, listing)
    is_disconnected = False
    for number, (depth, color) in enumerate(pairs):
        color_from_depth = tree.lookup_transform(frame, depth.frame, depth.stamp)
        is_disconnected |= color_from_depth is None
        if color_from_depth is not None and _is_identity(color_from_depth):
            color_from_depth = None
        pose = None if pose_at is None else pose_at(depth.stamp)
        cameras = (color_camera((color or depth).stamp), depth_camera(depth.stamp))
        images = make_bag_images(bag, depth, color)
        listing.entries.append(
            FrameEntry(images, *cameras, pose, path, number, depth.stamp, color_from_depth)
        )
    if is_disconnected:
        text = f"TF does not join {depth_frame} to {frame}, so depth and color are taken to be aligned."
        listing.warn("calibration", text)
    if pose_at is not None and all(entry.pose is None for entry in listing.entries):
        listing.warn("pose_source", f"The bag has no pose of {frame} at any image's time. It is tracked.")
    return listing


def _is_identity(transform: np.ndarray) -> bool:
    return np.allclose(transform, np.eye(4), atol=1e-6)


def _choose_cameras(
    bag: Bag,
    color_topic: str,
    depth_topic: str,
    color_from_depth: np.ndarray | None,
    options: ScanOptions,
    listing: Listing,
) -> tuple[CalibrationByTime, CalibrationByTime]:
    """Return the color and depth calibrations as functions of time. Aligned cameras may share one."""
    given, given_depth = get_user_camera(options), get_user_depth_camera(options)
    color = _read_camera_info(bag, color_topic) or (None if given is None else lambda _: given)
    depth = _read_camera_info(bag, depth_topic) or (None if given_depth is None else lambda _: given_depth)
    if color is not None and depth is not None:
        return color, depth
    topic, flag = (color_topic, "--intrinsics") if color is None else (depth_topic, "--depth-intrinsics")
    problem = f"has no intrinsics (CameraInfo) for {topic}"
    if (shared := color or depth) is None:
        raise InputError(f"{bag.path} {problem}. Give them with {flag}.")
    if not re.search(ALIGNED, depth_topic.lower()):
        is_separate = given is None if color_from_depth is None else not _is_identity(color_from_depth)
        if is_separate:
            raise InputError(
                f"{bag.path} {problem}, and depth and color come from separate cameras. "
                f"Give {flag} FX,FY,CX,CY, or record that camera_info topic too."
            )
        text = f"The bag {problem}, so the other camera's are used. If they differ, give {flag}."
        listing.warn("calibration", text)
    return shared, shared


def _choose_poses(
    bag: Bag, tree: TfTree, frame: str, options: ScanOptions, listing: Listing
) -> Callable[[float], np.ndarray | None] | None:
    """Return a function from time to camera pose, from TF or else a topic, and warn of unused sources."""
    if options.world_frame is not None and options.world_frame.strip("/") not in tree.list_frames():
        raise unknown_name_error("--world-frame", options.world_frame, tree.list_frames())
    world = (options.world_frame or tree.list_ancestors(frame)[-1]).strip("/")
    topics = read_pose_topics(bag, options.pose_topic)
    names = ", ".join(topic.name for topic in topics)
    if options.pose_topic is None and tree.has_moving_link(frame, world):
        if topics:
            text = f"The poses come from TF. Not used: {names}. To use one, give --pose-topic."
            listing.warn("pose_source", text)
        if (interval := tree.measure_interval(frame, world)) > MAX_POSE_GAP_S:
            text = f"TF has a pose only every {interval:.1f} s. Those between are interpolated."
            listing.warn("pose_source", text)
        return partial(tree.lookup_transform, world, frame)

    topics = [topic for topic in topics if topic.child_frame in tree.list_ancestors(frame)] or topics
    if len(topics) != 1:
        if topics:
            text = f"Several topics have poses, so the camera is tracked: {names}. Give --pose-topic."
            listing.warn("pose_source", text)
        elif moving := tree.list_moving_frames():
            problem = f"TF moves {', '.join(moving[:5])}, but not the camera's frame {frame!r}."
            listing.warn("pose_source", f"{problem} The camera is tracked.")
        return None
    name, child, trajectory = topics[0]
    if options.pose_topic is None and names != name:
        text = f"The poses come from {name}. To use another of {names}, give --pose-topic."
        listing.warn("pose_source", text)

    def at(time: float) -> np.ndarray | None:
        return trajectory.interpolate(time, max(MAX_POSE_GAP_S, MAX_BRIDGED_INTERVALS * trajectory.interval))

    if tree.list_ancestors(child)[-1] == tree.list_ancestors(frame)[-1] and child:

        def through_tree(time: float) -> np.ndarray | None:
            world_from_child, child_from_camera = at(time), tree.lookup_transform(child, frame, time)
            if world_from_child is None or child_from_camera is None:
                return None
            return world_from_child @ child_from_camera

        return through_tree
    # The pose may be the camera's or its carrier's. Convention inference decides which.
    body = tree.find_rigid_root(frame)
    if body != frame and (body_from_camera := tree.lookup_transform(body, frame, 0.0)) is not None:
        listing.convention = replace(listing.convention, hand_eye=body_from_camera, is_hand_eye_guessed=True)
    return at


def _choose_image_topics(bag: Bag, options: ScanOptions) -> tuple[str, str]:
    """Return the depth and color topics, preferring uncompressed and aligned images of one camera."""
    topics = [topic for topic, kind in bag.topics.items() if kind in ("Image", "CompressedImage")]
    images = {topic: get_encoding(bag.read_first(topic)) for topic in topics}
    depths = [
        topic
        for topic, encoding in images.items()
        if re.match("16uc1|32fc1|mono16", encoding) and not re.search(NOT_COLOR, topic.lower())
    ]
    preferred = _filter_preferred(bag, depths, "depth", ALIGNED)
    depth = _choose_topic(bag, "depth", options.depth_topic, images, preferred)
    colors = [topic for topic in images if topic != depth and (topic not in depths or "depth" not in depth)]
    colors = [topic for topic in colors if not re.search(NOT_COLOR, topic.lower())] or colors
    colors = [topic for topic in colors if "depth" not in topic.lower()] or colors
    colors = colors or [topic for topic in depths if "depth" not in topic.lower() and topic != depth]
    shared_parts = {topic: len(commonprefix([topic.split("/"), depth.split("/")])) for topic in colors}  # noqa: RUF071
    colors = [topic for topic in colors if shared_parts[topic] == max(shared_parts.values())]
    preferred = _filter_preferred(bag, colors, "colou?r|rgb", "rect")
    return depth, _choose_topic(bag, "color", options.color_topic, images, preferred)


def _filter_preferred(bag: Bag, topics: list[str], *patterns: str) -> list[str]:
    for pattern in patterns:
        topics = [topic for topic in topics if re.search(pattern, topic.lower())] or topics
    return [topic for topic in topics if bag.topics[topic] == "Image"] or topics


def _choose_topic(bag: Bag, kind: str, given: str | None, images: dict[str, str], likely: list[str]) -> str:
    if given is not None:
        if given not in images:
            raise unknown_name_error(f"--{kind}-topic", given, images)
        return given
    if len(likely) > 1:
        raise InputError(f"{bag.path} has several {kind} topics: {', '.join(likely)}. Give --{kind}-topic.")
    if not likely:
        advice = (
            f"Its images are on {', '.join(images)}: give --{kind}-topic." if images else "It has no images."
        )
        raise InputError(f"{bag.path} has no {kind} topic. {advice}")
    return likely[0]


def _read_camera_info(bag: Bag, topic: str) -> CalibrationByTime | None:
    """Return an image topic's calibration as a function of time, from its `CameraInfo` topic, or None."""
    infos = [name for name, kind in bag.topics.items() if kind == "CameraInfo"]
    folder = re.sub(r"/compressed\w*$", "", topic).rpartition("/")[0]
    frame = getattr(getattr(bag.read_first(topic), "header", None), "frame_id", None)
    beside = [name for name in infos if name.rpartition("/")[0] == folder]
    in_frame = [name for name in infos if (info := bag.read_first(name)) and info.header.frame_id == frame]
    candidates = [name for name in beside if name in in_frame] or beside or in_frame
    candidates.sort(key=lambda name: -len(commonprefix([name, topic])))  # noqa: RUF071
    times: list[float] = []
    cameras: list[Calibration] = []
    for place, info in bag.messages(candidates[:1]):
        camera = parse_camera_info(info, bag.path, rectified="rect" in topic.lower())
        if camera and (
            not cameras or camera.lens != cameras[-1].lens or (camera.matrix != cameras[-1].matrix).any()
        ):
            times.append(get_stamp_seconds(info, place))
            cameras.append(camera)
    return (lambda time: cameras[max(bisect_right(times, time) - 1, 0)]) if cameras else None
