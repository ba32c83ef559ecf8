"""Compare recorded frames with renders of the recorded postures, to check view, colors and arm pose."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import cv2
import numpy as np
from PIL import Image

from reconstruct.scene.entities import ROBOT_KINDS
from reconstruct.scene.manifest import Camera
from simbridge.calibration.camera_pose import MIN_SIMILARITY, measure_similarity
from simbridge.playback.findings import Advisor, Finding
from simbridge.playback.player import NO_GOAL, pose_robot, prepare_world
from simbridge.playback.recordings import Recording
from simbridge.rendering.camera_placement import resize_camera
from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.images import View
from simbridge.rendering.snapshots import Snapshot
from simbridge.sim.world import World

FRAMES_PER_RECORDING = 6
WORKING_SIDE_PX = 320
MASK_MARGIN_PX = 9
MIN_COMPARED_SHARE = 0.1  # A view with a smaller share of pixels that show the scan is not compared.
MIN_CONTRAST_LEVELS = 3.0  # A view whose gray levels have a smaller standard deviation is not compared.
# These image shifts are tried, as fractions of the width. A shift must raise the likeness by the gain.
SHIFT_SHARES, SHIFT_DIRECTIONS = (0.015, 0.03, 0.05, 0.08), np.radians(np.arange(0, 360, 30))
MIN_SHIFT_GAIN = 0.1
MAX_COLOR_ERROR_LEVELS = 12.0

# A pixel counts as changed if one channel differs by this much. A real arm may have less contrast.
MIN_RENDERED_CHANGE_LEVELS, MIN_REAL_CHANGE_LEVELS = 30, 12
MIN_CHANGED_SHARE = 0.005  # An arm that changes a smaller fraction of the pixels cannot be located.
# Agreement is the fraction of the rendered arm's changed pixels that also change in the real frames. Below
# the first value the arm counts as misplaced, and a joint correction must reach the second value.
MIN_ARM_AGREEMENT, MIN_CORRECTED_AGREEMENT = 0.7, 0.85
JOINT_OFFSETS_RAD = np.radians([-90, -45, -30, -20, -10, 10, 20, 30, 45, 90])


@dataclass(frozen=True)
class _Frame:
    recording: Recording
    step: int
    photo: np.ndarray  # As it was recorded.


def fit_camera_to_frame(camera: Camera, frame: np.ndarray, longest_side: int) -> Camera:
    """Return the camera with a recorded frame's shape, and with even sides of at most `longest_side`."""
    scale = min(longest_side / max(frame.shape[:2]), 1.0)
    height, width = (max(2, 2 * round(side * scale / 2)) for side in frame.shape[:2])
    return resize_camera(camera, (width, height))


def resize_frame(frame: np.ndarray, camera: Camera) -> np.ndarray:
    return cv2.resize(frame, (camera.width, camera.height), interpolation=cv2.INTER_AREA)


def check_cameras(
    world: World, rig: CameraRig, recordings: Sequence[Recording], advisor: Advisor
) -> Iterator[Finding]:
    prepare_world(world, recordings[0])
    is_arm_misplaced = False
    for camera in sorted(rig.cameras.values(), key=lambda camera: camera.mount):  # Fixed cameras come first.
        frames = [frame for recording in recordings for frame in _sample_frames(recording, camera.name)]
        if frames and not (camera.mount == "tool" and is_arm_misplaced):
            for finding in _CameraCheck(world, rig, camera, frames, advisor).run():
                is_arm_misplaced |= finding.code not in ("camera_view", "camera_colors")
                yield finding


def _sample_frames(recording: Recording, camera: str) -> Iterator[_Frame]:
    if camera in recording.cameras:
        steps = np.linspace(0, len(recording.joints) - 1, FRAMES_PER_RECORDING).round()
        for step, photo in enumerate(recording.cameras[camera]()):
            if step in steps:
                yield _Frame(recording, step, photo)


class _CameraCheck:
    def __init__(
        self, world: World, rig: CameraRig, camera: Camera, frames: list[_Frame], advisor: Advisor
    ) -> None:
        self._world, self._rig, self._stored, self._frames, self._advisor = (
            world,
            rig,
            camera,
            frames,
            advisor,
        )
        # A backdrop would match the recording even if the camera's pose in the scan were wrong.
        scan_only = camera.model_copy(update={"backdrop": None})
        self._camera = fit_camera_to_frame(scan_only, frames[0].photo, WORKING_SIDE_PX)
        self._photos = np.array([resize_frame(frame.photo, self._camera) for frame in frames])
        self._robot_ids = [entity.index for entity in world.entities if entity.kind in ROBOT_KINDS]
        self._object_ids = [entity.index for entity in world.entities if entity.kind in ("object", "part")]

    def run(self) -> Iterator[Finding]:
        views = self._render(self._frames, [frame.recording.joints[frame.step] for frame in self._frames])
        scores = np.array([self._score_view(photo, views[i]) for i, photo in enumerate(self._photos)])
        if np.isnan(scores).all():
            return
        # One matching frame confirms a fixed camera's pose. The real scene may have changed in the others.
        likeness = float(np.nanmax(scores) if self._camera.mount == "scene" else np.nanmedian(scores))
        if likeness < MIN_SIMILARITY:
            evidence = f"Their likeness is {likeness:.2f}, and a match has at least {MIN_SIMILARITY:g}."
            yield self._report_view(evidence, int(np.flatnonzero(~np.isnan(scores))[0]))
            return
        best = int(np.nanargmax(scores))
        if shift := self._find_shift(self._photos[best], views[best]):
            yield self._report_view(f"It is shifted by about {shift:.0%} of the image's width.", best)
            return
        differences = self._photos[best].astype(float) - views.rgb[best]
        smooth = cv2.GaussianBlur(differences, (0, 0), 2.0)[self._mask_out(views[best], self._robot_ids)]
        if (error := float(np.median(np.abs(smooth).max(axis=1)))) > MAX_COLOR_ERROR_LEVELS:
            yield self._report_colors(error, best)
        if self._camera.mount == "scene" and self._measure_arm_agreement(views)[0] < MIN_ARM_AGREEMENT:
            yield self._report_arm()

    def _render(self, frames: Sequence[_Frame], postures: Sequence[np.ndarray]) -> View[np.ndarray]:
        snapshots = []
        for frame, joints in zip(frames, postures, strict=True):
            pose_robot(self._world, frame.recording, frame.step, joints)
            snapshots.append(Snapshot.from_world(self._world, NO_GOAL))
        return self._rig.render(self._camera, snapshots).to_numpy()

    def _mask_out(self, view: View[np.ndarray], ids: Sequence[int]) -> np.ndarray:
        """Return a mask of the pixels that show the scan, and are clear of these entities."""
        margin = max(3, MASK_MARGIN_PX * max(view.ids.shape) // WORKING_SIDE_PX)
        is_clear = (
            cv2.dilate(np.isin(view.ids, ids).astype(np.uint8), np.ones((margin, margin), np.uint8)) == 0
        )
        return np.asarray(is_clear & (view.depth > 0))

    def _list_masks(self, view: View[np.ndarray]) -> list[np.ndarray]:
        """Return the pixels to compare with the objects and then without them, where there are enough."""
        masks = (self._mask_out(view, ids) for ids in (self._robot_ids, self._robot_ids + self._object_ids))
        gray = view.rgb.mean(axis=2)
        return [m for m in masks if m.mean() >= MIN_COMPARED_SHARE and gray[m].std() >= MIN_CONTRAST_LEVELS]

    def _score_view(self, photo: np.ndarray, view: View[np.ndarray]) -> float:
        """Return the likeness with or without the objects, which may have moved. NaN if the view is blank."""
        return max(
            (measure_similarity(photo, view.rgb, mask) for mask in self._list_masks(view)), default=np.nan
        )

    def _find_shift(self, photo: np.ndarray, view: View[np.ndarray]) -> float:
        """Return the share of the width by which a shifted photo matches clearly better, or 0.

        The background alone must not match worse, or else only the objects have moved.
        """
        masks = self._list_masks(view)
        unshifted = np.array([measure_similarity(photo, view.rgb, mask) for mask in masks])
        best_gain, best_share = MIN_SHIFT_GAIN, 0.0
        for share, direction in product(SHIFT_SHARES, SHIFT_DIRECTIONS):
            offset = share * photo.shape[1] * np.array([np.cos(direction), np.sin(direction)])
            matrix = np.column_stack([np.eye(2), offset])
            moved = cv2.warpAffine(photo, matrix, photo.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
            gains = np.array([measure_similarity(moved, view.rgb, mask) for mask in masks]) - unshifted
            if gains[0] > best_gain and gains[-1] > -MIN_SHIFT_GAIN:
                best_gain, best_share = gains[0], share
        return best_share

    def _measure_arm_agreement(self, views: View[np.ndarray]) -> tuple[float, float]:
        """Compare real and rendered frame differences, which do not depend on the real arm's colors.

        Returns:
            The share of the rendered arm's changes that are real, and the Dice overlap of the two changes.
        """
        real, rendered = (
            np.abs(np.diff(images.astype(np.int16), axis=0)).max(axis=-1)
            for images in (self._photos[: len(views.rgb)], views.rgb)
        )
        is_arm = np.isin(views.ids, self._robot_ids)
        rendered = (rendered > MIN_RENDERED_CHANGE_LEVELS) & (is_arm[1:] != is_arm[:-1])
        real = real > MIN_REAL_CHANGE_LEVELS
        if rendered.mean() < MIN_CHANGED_SHARE:
            return 1.0, 0.0
        both = (real & rendered).sum()
        return float(both / rendered.sum()), float(2 * both / (real.sum() + rendered.sum()))

    def _report_arm(self) -> Finding:
        """Name a joint whose other sign or zero puts the arm where the frames show it, or else the base."""
        robot, frames = self._world.robot, self._frames[:FRAMES_PER_RECORDING]
        recorded = np.array([frame.recording.joints[frame.step] for frame in frames])
        changes = [(-1.0, 0.0), *((1.0, offset) for offset in JOINT_OFFSETS_RAD)]
        candidates = []
        for index, (sign, offset) in product(range(recorded.shape[1]), changes):
            postures = recorded.copy()
            postures[:, index] = sign * postures[:, index] + offset
            agreement, overlap = self._measure_arm_agreement(self._render(frames, list(postures)))
            if agreement >= MIN_CORRECTED_AGREEMENT and overlap > 0:
                candidates.append((overlap, robot.kinematics.names[index], sign, offset))
        problem = f"The camera {self._camera.name} shows the real arm away from its recorded joint positions"
        if not candidates:
            text = f"{problem}. Measure the base pose. If it is right, check the joints' zeros and unit."
            return Finding("base_pose", "", text, self._advisor.format_robot_calibration(robot))
        _, name, sign, offset = max(candidates)
        change = (
            "with its sign flipped" if sign < 0 else f"with about {np.degrees(offset):+.0f} degrees added"
        )
        text = (
            f"{problem}, and agrees with {name} {change}. Calibrate that joint on the real robot to the "
            "URDF's zero and direction, and record again."
        )
        if name == robot.kinematics.names[0] and sign > 0:
            text += " A base that is rotated by that angle would look the same."
        return Finding("joint_sign" if sign < 0 else "joint_offset", name, text)

    def _report_view(self, evidence: str, index: int) -> Finding:
        name, frame = self._camera.name, self._frames[index]
        arguments = [self._save_frame(index), "--camera", name, "--intrinsics", "CAMERA_INFO.yaml"]
        text = f"The real camera {name} has a different view from the simulated one. {evidence}"
        text += " Calibrate the camera's pose."
        if self._camera.mount == "tool":
            text += (
                " A wrist camera also needs the right base pose, so run `simbridge calibrate robot` first."
            )
            joints = frame.recording.joints[frame.step]
            arguments.append("--joints=" + ",".join(f"{angle:.4f}" for angle in joints))
        return Finding("camera_view", name, text, self._advisor.format_calibration("camera", arguments))

    def _report_colors(self, error: float, index: int) -> Finding:
        name, (height, width) = self._camera.name, self._frames[index].photo.shape[:2]
        arguments = [self._save_frame(index), "--camera", name]
        if not (self._stored.calibrated and self._stored.mount == "scene"):
            matrix = np.array(resize_camera(self._stored, (width, height)).intrinsics)
            arguments += [
                "--intrinsics",
                ",".join(f"{value:.1f}" for value in matrix[[0, 1, 0, 1], [0, 1, 2, 2]]),
            ]
        text = (
            f"The camera {name} has the right view, but its colors differ by {error:.0f} levels of 255. Lock "
            "its exposure and white balance, and fit its colors."
        )
        return Finding("camera_colors", name, text, self._advisor.format_calibration("color", arguments))

    def _save_frame(self, index: int) -> str:
        number = list(self._rig.cameras).index(self._camera.name)
        save = partial(Image.fromarray(self._frames[index].photo).save, format="PNG")
        return self._advisor.save(f"frames/camera_{number}.png", save)
