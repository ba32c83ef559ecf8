"""Read camera poses from a ROS bag: from its TF tree, or from an odometry or motion capture topic."""

import re
from array import array
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from reconstruct.core.errors import unknown_name_error
from reconstruct.scans.readers.bags import Bag, flatten_transform, get_stamp_seconds
from reconstruct.scans.timeline import MAX_POSE_GAP_S, Trajectory, make_valid_pose

MIN_SLOW_INTERVAL_S = 0.15
MAX_BRIDGED_INTERVALS = 3.0  # A slow link is interpolated across this many of its own intervals.

POSE_TYPES = ("PoseStamped", "PoseWithCovarianceStamped", "Odometry", "TransformStamped", "Path")
NOT_MEASURED = r"goal|target|initial|setpoint|command|cmd|desired|plan"


class TfTree:
    """The tree of coordinate frames in a bag's TF messages, with its static and moving links."""

    def __init__(self, bag: Bag) -> None:
        self._parents: dict[str, str] = {}
        static = set()
        rows: dict[str, array[float]] = defaultdict(lambda: array("d"))
        topics = [topic for topic, kind in bag.topics.items() if kind.lower() == "tfmessage"]
        for address, message in bag.messages(topics):
            for link in message.transforms if message else ():
                child = link.child_frame_id.strip("/")
                self._parents[child] = link.header.frame_id.strip("/")
                if "static" in address.topic:
                    static.add(child)
                rows[child].extend((get_stamp_seconds(link, address), *flatten_transform(link.transform)))
        self._fixed: dict[str, np.ndarray | None] = {}
        self._moving: dict[str, Trajectory] = {}
        for child, numbers in rows.items():
            table = np.reshape(numbers, (-1, 8))
            # Older drivers repeat fixed links on /tf. On /tf_static, the last message holds for all time.
            if child in static or (table[:, 1:] == table[0, 1:]).all():
                self._fixed[child] = make_valid_pose(table[-1, 1:4], table[-1, 4:])
            else:
                self._moving[child] = Trajectory(table)

    def list_ancestors(self, frame: str) -> list[str]:
        """Return `frame` and its ancestors, up to the root of its tree."""
        frames = [frame]
        while frames[-1] in self._parents and self._parents[frames[-1]] not in frames:
            frames.append(self._parents[frames[-1]])
        return frames

    def list_frames(self) -> list[str]:
        return sorted({*self._parents, *self._parents.values()})

    def has_moving_link(self, frame: str, other: str) -> bool:
        """Tell whether two frames are connected by a path that has a moving link."""
        ours, theirs = self.list_ancestors(frame), self.list_ancestors(other)
        return ours[-1] == theirs[-1] and bool((set(ours) ^ set(theirs)) & self._moving.keys())

    def find_rigid_root(self, frame: str) -> str:
        """Return the highest TF ancestor of `frame` that is connected to it by static links only."""
        ancestors = self.list_ancestors(frame)
        return next((name for name in ancestors if name in self._moving), ancestors[-1])

    def list_moving_frames(self) -> list[str]:
        return sorted(self._moving)

    def measure_interval(self, a: str, b: str) -> float:
        """Return the publishing interval in seconds of the fastest moving link between two TF frames."""
        links = (set(self.list_ancestors(a)) ^ set(self.list_ancestors(b))) & self._moving.keys()
        return min((self._moving[frame].interval for frame in links), default=0.0)

    def lookup_transform(self, a: str, b: str, time: float) -> np.ndarray | None:
        """Return `a_from_b` at `time`, or None if the two frames are not connected then."""
        above_a, above_b = self.list_ancestors(a), self.list_ancestors(b)
        if above_a[-1] != above_b[-1]:
            return None
        ends, fastest = [], self.measure_interval(a, b)
        for chain, other in ((above_a, above_b), (above_b, above_a)):
            shared_from_end = np.eye(4)
            for frame in (frame for frame in chain if frame not in other):
                moves = frame in self._moving
                link = self._interpolate_link(frame, time, fastest) if moves else self._fixed[frame]
                if link is None:
                    return None
                shared_from_end = link @ shared_from_end
            ends.append(shared_from_end)
        return np.linalg.inv(ends[0]) @ ends[1]

    def _interpolate_link(self, frame: str, time: float, fastest_interval: float) -> np.ndarray | None:
        """Interpolate the transform from `frame` to its parent at `time`, allowing for slow publishers."""
        link = self._moving[frame]
        if link.interval > max(MIN_SLOW_INTERVAL_S, MAX_BRIDGED_INTERVALS * fastest_interval):
            # A slow link beside a fast one is a correction, such as map to odom, and holds until the next.
            return link.interpolate(time, np.inf, np.inf)
        if link.is_still_around(time):  # Some links are published only when they change.
            return link.interpolate(time, np.inf)
        return link.interpolate(time, max(MAX_POSE_GAP_S, MAX_BRIDGED_INTERVALS * link.interval))


class PoseTopic(NamedTuple):
    name: str
    child_frame: str  # The frame whose poses the topic holds, or empty if the message's type does not say.
    trajectory: Trajectory


def read_pose_topics(bag: Bag, given: str | None) -> list[PoseTopic]:
    """Read the pose topic `given`, or else every topic whose poses change and are not commands or goals."""
    names = [topic for topic, kind in bag.topics.items() if kind in POSE_TYPES]
    if given is not None and given not in names:
        raise unknown_name_error("--pose-topic", given, names)
    topics = []
    for name in [given] if given else [name for name in names if not re.search(NOT_MEASURED, name.lower())]:
        rows: list[list[float]] = []
        child_frame = ""
        for address, message in bag.messages([name]):
            if hasattr(message, "poses"):  # Each message of a path holds all of it so far.
                rows = [[get_stamp_seconds(pose, address), *_flatten_pose(pose)] for pose in message.poses]
            elif message is not None:
                rows.append([get_stamp_seconds(message, address), *_flatten_pose(message)])
                child_frame = getattr(message, "child_frame_id", "").strip("/")
        if given or (rows and np.ptp(rows, axis=0)[1:].any()):
            topics.append(PoseTopic(name, child_frame, Trajectory(rows)))
    return topics


def _flatten_pose(message: Any) -> list[float]:
    """Return a pose or transform message as `x y z qx qy qz qw`."""
    if hasattr(message, "transform"):
        return flatten_transform(message.transform).tolist()
    pose = getattr(message.pose, "pose", message.pose)
    position, orientation = pose.position, pose.orientation
    return [position.x, position.y, position.z, orientation.x, orientation.y, orientation.z, orientation.w]
