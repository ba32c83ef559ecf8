"""Arms and hands made of boxes, in the layouts of common robots. Every arm ends in a link called `flange`."""

import numpy as np

from simbridge.robots.description import read_robot_description
from simbridge.robots.importing import measure_robot
from tests.simbridge.models import joint, link, write_urdf

X, Y, Z = (1, 0, 0), (0, 1, 0), (0, 0, 1)
FULL_TURNS = (-2 * np.pi, 2 * np.pi)


def inline_arm(wrist=2.9, size=1.0, foot=0.0, forearm_roll=2.9):
    """Six joints in one plane, as a ViperX has. Its shoulder is 8 mm above its underside, at `foot`."""

    def part(name, width, length):
        return link(name, size * np.array([width, width, length]), (0, 0, size * length / 2))

    def hinge(name, parent, child, height, axis, limit=2.9):
        return joint(name, "revolute", parent, child, (0, 0, height), axis, (-limit, limit))

    return [
        link("base", (0.16 * size, 0.16 * size, 0.008), (0, 0, foot + 0.004)),
        *(part(*each) for each in (("turret", 0.06, 0.16), ("upper", 0.05, 0.35), ("lower", 0.05, 0.3))),
        *(part(name, 0.04, 0.04) for name in ("roll", "wrist", "flange")),
        hinge("pan", "base", "turret", foot + 0.008, Z),
        hinge("shoulder", "turret", "upper", 0.16 * size, Y),
        hinge("elbow", "upper", "lower", 0.35 * size, Y),
        hinge("twist", "lower", "roll", 0.3 * size, Z, forearm_roll),
        hinge("bend", "roll", "wrist", 0.04 * size, Y),
        hinge("turn", "wrist", "flange", 0.04 * size, Z, wrist),
    ]


def offset_wrist_arm():
    """The layout and lengths of a UR5e. Its wrist can flip, which puts it beyond the tool."""
    names = ("base", "turret", "upper", "lower", "wrist_1", "wrist_2", "flange")
    origins = [(0, 0, 0.16), (0, 0, 0), (-0.425, 0, 0), (-0.39, 0, 0.13), (0, -0.1, 0), (0, 0.1, 0)]
    turns = np.radians([(0, 0, 180), (90, 0, 0), (0, 0, 0), (0, 0, 0), (90, 0, 0), (-90, 0, 0)])
    joints = [
        joint(f"joint_{i}", "revolute", *names[i : i + 2], at, Z, FULL_TURNS, rpy=rpy)
        for i, (at, rpy) in enumerate(zip(origins, turns, strict=True))
    ]
    return [*(link(name, (0.04, 0.04, 0.04), (0, 0, 0.02)) for name in names), *joints]


def parallel_hand(degrees=0, first=1):
    """Two sliding fingers on a palm that is mounted at an angle. The `first` listed opens along +y or -y."""
    parts = _palm(degrees)
    for name, side, more in (("one", first, ""), ("two", -first, '<mimic joint="one"/>')):
        parts += [
            link(name, (0.02, 0.01, 0.06), (0, 0.005 * side, 0.03)),
            joint(name, "prismatic", "palm", name, (0, 0, 0.03), (0, side, 0), (0, 0.04), more),
        ]
    return parts, "joint = 'one'\nclosed = 0.0\nopen = 0.04"


def linkage_hand():
    """Light knuckles whose pads stay parallel. As in Robotiq's own URDF, the pads' limits are wrong."""
    parts = _palm(0)
    for name, side in (("one", 1), ("two", -1)):
        follows, opposes = '<mimic joint="one"/>' * (side < 0), '<mimic joint="one" multiplier="-1"/>'
        axis, pad = (side, 0, 0), f"{name}_pad"
        parts += [
            link(name, (0.02, 0.008, 0.055), (0, 0, 0.0275)),
            link(pad, (0.022, 0.006, 0.05), (0, -0.007 * side, 0.025)),
            joint(name, "revolute", "palm", name, (0, 0.05 * side, 0.03), axis, (0, 0.82), follows),
            joint(pad, "revolute", name, pad, (0, 0, 0.055), axis, (0, 0.82), opposes),
        ]
    return parts, "joint = 'one'\nclosed = 0.815\nopen = 0.0"


def three_finger_hand(more):
    """A thumb and two fingers, which have passed each other at `closed`. `more` is in the fingers' joints."""
    parts = _palm(0)
    for name, at, side in (("one", (0, 0.05), 1), ("two", (0.01, -0.03), -1), ("three", (-0.01, -0.03), -1)):
        parts += [
            link(name, (0.018, 0.01, 0.09), (0, 0, 0.045)),
            joint(name, "revolute", "palm", name, (*at, 0.03), (side, 0, 0), (0, 1.5), more * (side < 0)),
        ]
    return parts, "joint = 'one'\nclosed = 1.2\nopen = 0.0"


def _palm(degrees):
    mount = joint("mount", "fixed", "flange", "palm", (0, 0, 0.04), rpy=(0, 0, np.radians(degrees)))
    return [link("palm", (0.04, 0.11, 0.03), (0, 0, 0.015)), mount]


def write_robot(folder, arm, hand, more=""):
    """Return the path of the description."""
    parts, gripper = hand
    write_urdf(folder / "robot.urdf", *arm, *parts)
    (folder / "robot.toml").write_text(
        f"urdf = 'robot.urdf'\ntool_link = 'palm'\n{more}\n[gripper]\n{gripper}"
    )
    return folder / "robot.toml"


def measure(*arguments):
    """Takes the arguments of `write_robot`."""
    description = read_robot_description(str(write_robot(*arguments)))
    return measure_robot(description.tree, description.config)
