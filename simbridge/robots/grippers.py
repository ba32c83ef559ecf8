"""Measure a hand from its meshes: where the tool frame is, and how the fingers open."""

import numpy as np

from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.assets.mesh_splats import sample_meshes
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, make_pose, rotation_about_z, transform_points
from reconstruct.scene.urdf import Urdf
from simbridge.robots.description import GripperConfig
from simbridge.robots.model import Gripper

SURFACE_SAMPLES_PER_LINK = 20_000
OPENING_SAMPLES = 9
PAD_LENGTH_M = 0.01  # The gap is measured over this much of the fingertips.
TOOL_DEPTH_M = 0.007  # Behind the tips.
PALM_DEPTH_M = 0.03
MIN_OPENING_M = 0.005
MAX_OVERLAP_M = 0.01  # Of the fingertips, when closed.
CONTACT_SEARCH_SAMPLES = 25
FINGERTIP_TOLERANCE_M = 0.002  # Links that end within this of the hand's front are fingertips.
MAX_RANGE_EXCESS_FRACTION = (
    0.25  # How far `closed` and `open` may lie beyond the joint's limits, as a share of its range.
)
MIN_FLANGE_SIZE_M = 0.02  # The size of a tool that has no shape.


class HandGeometry:
    """The links beyond the arm's last joint. Points are in a frame on `link`, with z out of the hand."""

    def __init__(self, tree: Urdf, link: str, link_from_hand: np.ndarray) -> None:
        self._tree, self._link, self.link_from_tool = tree, link, link_from_hand
        wrist = [joint for joint in tree.chain_to(link) if joint.kind != "fixed"][-1]
        names = [name for name in tree.links if wrist in tree.chain_to(name)]
        dots = {
            name: sample_meshes(read_link_meshes(tree, name, "collision"), SURFACE_SAMPLES_PER_LINK).points
            for name in names
        }
        self._dots = {name: points for name, points in dots.items() if len(points)}

    def measure_flange(self) -> Gripper:
        """Moves the tool frame to its front."""
        points = np.concatenate(
            [*self._points({}).values(), MIN_FLANGE_SIZE_M / 2 * np.array([(1, 1, 0), (-1, -1, -1)])]
        )
        front = points[:, 2].max()
        self.link_from_tool = self.link_from_tool @ make_pose(None, (0, 0, front))
        width, depth = (2 * np.abs(points[points[:, 2] > front - PALM_DEPTH_M, :2]).max(axis=0)).tolist()
        return Gripper(width, depth / 2, float(np.ptp(points[:, 2])), 0.0, (width, depth))

    def measure_gripper(self, form: GripperConfig) -> Gripper:
        """Moves the tool frame to between the closed fingertips, with y the way they open."""
        self._check_range(form)
        positions = np.linspace(form.closed, form.open, OPENING_SAMPLES)
        sides = self._fingers(form.joint, positions[0], positions[1])
        positions = np.linspace(self._find_meeting(sides, form), form.open, OPENING_SAMPLES)
        _, middle, tip, centre = self._gap(sides, {form.joint: positions[0]})
        self.link_from_tool = self.link_from_tool @ make_pose(None, (centre, middle, tip - TOOL_DEPTH_M))
        openings, middles, _, _ = np.array([self._gap(sides, {form.joint: each}) for each in positions]).T
        openings = np.maximum.accumulate(openings.clip(0)) + 1e-6 * np.arange(OPENING_SAMPLES)
        if openings[-1] - openings[0] < MIN_OPENING_M:
            raise self._no_fingers(form.joint)
        openings[0] = 0

        opened = np.concatenate(list(self._points({form.joint: positions[OPENING_SAMPLES // 2]}).values()))
        between = (
            np.hypot(opened[:, 0], opened[:, 1] - middles[OPENING_SAMPLES // 2])
            < openings[OPENING_SAMPLES // 2] / 5
        )
        palm = opened[between, 2].max(initial=opened[:, 2].min())
        closed = self._points({form.joint: positions[0]})
        fronts = [
            points[points[:, 2] > (palm + TOOL_DEPTH_M) / 2]
            for points in (_gather_points(closed, side) for side in sides)
        ]
        if not all(map(len, fronts)):
            raise InputError(
                f"In {self._tree.path}, the fingers do not both reach beyond the palm when {form.joint} is "
                f"at {positions[0]:g}. Give a `closed` at which their tips meet."
            )
        width, thickness, _ = np.max([np.ptp(points, axis=0) for points in fronts], axis=0).tolist()
        across, along = 2 * np.abs(opened[opened[:, 2] > palm - PALM_DEPTH_M, :2]).max(axis=0)
        return Gripper(
            finger_width=width,
            finger_thickness=thickness,
            finger_length=float(TOOL_DEPTH_M - palm),
            tip=TOOL_DEPTH_M,
            palm_size=(float(across), float(along)),
            joint=form.joint,
            fingers=sides,
            positions=tuple(positions.tolist()),
            openings=tuple(openings.tolist()),
            middles=tuple(middles.tolist()),
            speed=form.speed,
        )

    def _check_range(self, form: GripperConfig) -> None:
        joint = self._tree.joints[form.joint]
        slack = MAX_RANGE_EXCESS_FRACTION * (joint.high - joint.low)
        for key, position in (("closed", form.closed), ("open", form.open)):
            if not joint.low - slack <= position <= joint.high + slack:
                raise InputError(
                    f"`{key}` is {position:g}, but in {self._tree.path} {form.joint} moves from "
                    f"{joint.low:g} to {joint.high:g}. Give a position within that, in radians or metres."
                )

    def _find_meeting(self, sides: tuple[tuple[str, ...], ...], form: GripperConfig) -> float:
        """Return `closed`, or where the fingertips meet if they have passed each other by then."""
        if self._gap(sides, {form.joint: form.closed})[0] > -MAX_OVERLAP_M:
            return form.closed
        positions = np.linspace(form.closed, form.open, CONTACT_SEARCH_SAMPLES)
        gaps = np.array([self._gap(sides, {form.joint: each})[0] for each in positions])
        if gaps[-1] <= 0:
            raise self._no_fingers(form.joint)
        last = np.flatnonzero(gaps <= 0)[-1]
        return float(np.interp(0.0, gaps[last : last + 2], positions[last : last + 2]))

    def _points(self, joints: dict[str, float]) -> dict[str, np.ndarray]:
        poses = self._tree.base_from_links(joints)
        tool_from_base = invert(poses[self._link] @ self.link_from_tool)
        return {
            name: transform_points(tool_from_base @ poses[name], points)
            for name, points in self._dots.items()
        }

    def _fingers(self, joint: str, closed: float, ajar: float) -> tuple[tuple[str, ...], ...]:
        """The links that open towards +y, and the others. A single jaw faces what reaches farthest."""
        before, after = self._points({joint: closed}), self._points({joint: ajar})
        fronts = sorted(before, key=lambda name: -before[name][:, 2].max())
        moves = {name: (after[name] - before[name])[before[name][:, 2].argmax(), :2] for name in fronts}
        moving = [name for name in fronts if np.linalg.norm(moves[name]) > 1e-5]
        if not moving:
            raise self._no_fingers(joint)
        way = _find_opening_direction(before, {name: moves[name] for name in moving})
        turns = round(np.arctan2(-way[0], way[1]) / (np.pi / 36))  # Hands are built square, to 5 degrees.
        self.link_from_tool = self.link_from_tool @ make_pose(rotation_about_z(turns * np.pi / 36))
        ours = [name for name in moving if moves[name] @ way > 0]
        theirs = [name for name in moving if name not in ours] or [
            name for name in fronts if name not in moving
        ][:1]
        if not theirs:
            raise self._no_fingers(joint)
        self._check_driven(joint, [ours[0], theirs[0]])
        return tuple(ours), tuple(theirs)

    def _check_driven(self, joint: str, fingertips: list[str]) -> None:
        """Refuse a finger that `joint` leaves still although it has a joint of its own."""
        arm = self._tree.chain_to(self._link)
        for link in fingertips:
            own = [each for each in self._tree.chain_to(link) if each.kind != "fixed" and each not in arm]
            if own and not any(joint in (each.name, each.mimic and each.mimic.leader) for each in own):
                raise InputError(
                    f"In {self._tree.path}, the finger {link} moves by {own[0].name}, which does not follow "
                    f'{joint}. One joint must drive the gripper: add <mimic joint="{joint}"/>, with a '
                    "multiplier if needed, to the joint of every other finger, or make those joints fixed."
                )

    def _gap(
        self, sides: tuple[tuple[str, ...], ...], joints: dict[str, float]
    ) -> tuple[float, float, float, float]:
        """Its width and the y of its middle, the z of the tips, and their x."""
        points = self._points(joints)
        upper, lower = (_gather_points(points, side) for side in sides)
        tips = upper[:, 2].max(), lower[:, 2].max()
        upper, lower = (each[each[:, 2] > min(tips) - PAD_LENGTH_M] for each in (upper, lower))
        high, low = upper[:, 1].min(), lower[:, 1].max()
        shared = max(upper[:, 0].min(), lower[:, 0].min()), min(upper[:, 0].max(), lower[:, 0].max())
        return high - low, (high + low) / 2, max(tips), sum(shared) / 2

    def _no_fingers(self, joint: str) -> InputError:
        return InputError(
            f"In {self._tree.path}, {joint} does not part two fingers from `closed` to `open`. Check those, "
            f"and that the z axis of {self._link} points out of the hand, or turn it with `tool_rpy`."
        )


def _find_opening_direction(points: dict[str, np.ndarray], moves: dict[str, np.ndarray]) -> np.ndarray:
    """Return the move of the fingertip that best opposes the others, such as the thumb of three fingers."""
    front = max(points[name][:, 2].max() for name in moves)
    tips = [move for name, move in moves.items() if points[name][:, 2].max() > front - FINGERTIP_TOLERANCE_M]
    directions = np.array([move / np.linalg.norm(move) for move in tips])
    opposition = directions @ directions.sum(axis=0)
    # Ties are broken by direction, and not by the order of the links.
    return np.asarray(directions[np.lexsort(np.round([*directions.T, opposition], 2))[0]])


def _gather_points(points: dict[str, np.ndarray], names: tuple[str, ...]) -> np.ndarray:
    return np.concatenate([points[name] for name in names])
