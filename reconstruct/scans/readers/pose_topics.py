"""Poses that a ROS bag has on a topic of their own, as visual odometry and motion capture publish them."""

import re
from typing import Any, NamedTuple

import numpy as np

from reconstruct.core.errors import unknown_name_error
from reconstruct.scans.readers.bag_images import flatten_transform, get_stamp_seconds
from reconstruct.scans.readers.bags import Bag
from reconstruct.scans.timeline import Trajectory

POSE_TYPES = ("PoseStamped", "PoseWithCovarianceStamped", "Odometry", "TransformStamped", "Path")
NOT_MEASURED = r"goal|target|initial|setpoint|command|cmd|desired|plan"


class PoseTopic(NamedTuple):
    name: str
    child_frame: str  # The frame whose pose it is. It is empty where the message's type does not say.
    trajectory: Trajectory


def read_pose_topics(bag: Bag, given: str | None) -> list[PoseTopic]:
    """Read the `given` topic, or else every topic of measured poses that change."""
    names = [topic for topic, kind in bag.topics.items() if kind in POSE_TYPES]
    if given is not None and given not in names:
        raise unknown_name_error("--pose-topic", given, names)
    topics = []
    for name in [given] if given else [name for name in names if not re.search(NOT_MEASURED, name.lower())]:
        rows: list[list[float]] = []
        child_frame = ""
        for place, message in bag.messages([name]):
            if hasattr(message, "poses"):  # Each message of a path holds all of it so far.
                rows = [[get_stamp_seconds(each, place), *_flatten_pose(each)] for each in message.poses]
            elif message is not None:
                rows.append([get_stamp_seconds(message, place), *_flatten_pose(message)])
                child_frame = getattr(message, "child_frame_id", "").strip("/")
        if given or (rows and np.ptp(rows, axis=0)[1:].any()):
            topics.append(PoseTopic(name, child_frame, Trajectory(rows)))
    return topics


def _flatten_pose(message: Any) -> list[float]:
    """Return `x y z qx qy qz qw`."""
    if hasattr(message, "transform"):
        return flatten_transform(message.transform).tolist()
    pose = getattr(message.pose, "pose", message.pose)
    position, orientation = pose.position, pose.orientation
    return [position.x, position.y, position.z, orientation.x, orientation.y, orientation.z, orientation.w]
