"""Where things are in the observation `state`. The pose of every object follows, in the manifest's order."""

POSE_SIZE = 7

GOAL = slice(0, 3)
TARGET_POSITION = slice(3, 6)
TARGET_XYZW = slice(6, 10)
