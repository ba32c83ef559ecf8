"""ROS's tree of frames, from the TF messages in a bag."""

from array import array
from collections import defaultdict

import numpy as np

from reconstruct.scans.readers.bag_images import row_of, seconds
from reconstruct.scans.readers.bags import Bag
from reconstruct.scans.timeline import Trajectory, pose_of


class FrameTree:
    def __init__(self, bag: Bag) -> None:
        self._parents: dict[str, str] = {}
        rows: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for place, message in bag.messages(
            [t for t, kind in bag.topics.items() if kind.lower() == "tfmessage"]
        ):
            for link in message.transforms if message else ():
                child = link.child_frame_id.strip("/")
                self._parents[child] = link.header.frame_id.strip("/")
                rows[child].extend((seconds(link, place), *row_of(link.transform)))
        self._fixed: dict[str, np.ndarray | None] = {}
        self._moving: dict[str, Trajectory] = {}
        for child, numbers in rows.items():
            table = np.reshape(numbers, (-1, 8))
            if (table[:, 1:] == table[0, 1:]).all():  # On either topic: older drivers repeat these on /tf.
                self._fixed[child] = pose_of(table[0, 1:4], table[0, 4:])
            else:
                self._moving[child] = Trajectory(table)

    def lineage(self, frame: str) -> list[str]:
        """From `frame` up to the root of its tree."""
        frames = [frame]
        while frames[-1] in self._parents and self._parents[frames[-1]] not in frames:
            frames.append(self._parents[frames[-1]])
        return frames

    def frames(self) -> list[str]:
        return sorted({*self._parents, *self._parents.values()})

    def moves(self, frame: str, other: str) -> bool:
        """Whether the two are joined, by a path that changes."""
        ours, theirs = self.lineage(frame), self.lineage(other)
        return ours[-1] == theirs[-1] and bool((set(ours) ^ set(theirs)) & self._moving.keys())

    def between(self, a: str, b: str, time: float) -> np.ndarray | None:
        """`a_from_b`, or None where the two are not joined at that time."""
        above_a, above_b = self.lineage(a), self.lineage(b)
        if above_a[-1] != above_b[-1]:
            return None
        ends = []
        for own, other in ((above_a, above_b), (above_b, above_a)):
            shared_from_end = np.eye(4)
            for frame in (frame for frame in own if frame not in other):
                link = self._moving[frame].at(time) if frame in self._moving else self._fixed[frame]
                if link is None:
                    return None
                shared_from_end = link @ shared_from_end
            ends.append(shared_from_end)
        return np.linalg.inv(ends[0]) @ ends[1]
