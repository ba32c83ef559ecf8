"""`replay`: play real recordings open loop in a scene, compare, and say what to calibrate."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path

from reconstruct.core.errors import InputError
from reconstruct.runtime.atomic_output import open_draft_folder
from reconstruct.runtime.progress import report_if_slow, track
from simbridge.core.arguments import check_finite_array, check_integer
from simbridge.datasets.layout import INFO_PATH
from simbridge.datasets.real_options import RealDataOptions
from simbridge.placement import place_robot_and_cameras
from simbridge.playback.camera_checks import check_cameras
from simbridge.playback.findings import EXAMPLE_OUTPUT, Advisor
from simbridge.playback.joint_checks import check_arm, check_gripper
from simbridge.playback.log_recordings import read_log_source
from simbridge.playback.metrics import compare_recording
from simbridge.playback.recordings import Recording, Source, read_dataset_source
from simbridge.playback.report import PlaybackResult, write_report
from simbridge.playback.scene_checks import check_base_pose, describe_contacts
from simbridge.playback.videos import write_videos
from simbridge.rendering.cameras import CameraRig
from simbridge.scene import SceneLike, as_scene
from simbridge.sim.world import World, strip_geometry

DEFAULT_WINDOW_S = 8 / 15  # A DROID policy's action chunk.
DEFAULT_VIDEO_COUNT = 2
LOG_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".tsv.gz", ".xlsx")  # The files that are read from a folder.

PathLikeText = str | PathLike[str]


def replay(
    scene: SceneLike,
    recordings: PathLikeText | Iterable[PathLikeText],
    out: PathLikeText | None = None,
    *,
    episodes: Iterable[int] | None = None,
    window: int | None = None,
    videos: int = DEFAULT_VIDEO_COUNT,
    action_space: str | None = None,
    joint_units: str | None = None,
    gripper: tuple[float, float] | None = None,
    rename: Mapping[str, str] | None = None,
) -> PlaybackResult:
    """Play real recordings open loop in a scene, measure the errors, and say what to calibrate.

    Args:
        scene: A scene or its folder. It is not changed.
        recordings: One or more LeRobot data sets, joint logs, or folders of joint logs.
        out: A folder for the page, the videos and `replay.json`. With None, nothing is written.
        episodes: The episodes to play from each data set. The default is the first five.
        window: The steps in a window. The default is 8 at 15 Hz, or the same duration at other rates.
        videos: How many recordings get videos.
        action_space: The commands to play, where a recording has several kinds or does not say.
        joint_units: The unit of the recorded joints, where the recording does not show it.
        gripper: The recorded values for an open and a closed gripper, if they are not the robot's own.
        rename: For a data set's key, the camera or the column that it stands for.

    Returns:
        The errors and the findings. Print it, or call `to_dict()`.

    Raises:
        InputError: A recording is damaged or does not fit the scene's robot, or an option is invalid.
    """
    options = RealDataOptions(dict(rename or {}), action_space, joint_units, _check_gripper(gripper))
    chosen = (
        None if episodes is None else [check_integer("An episode", index, 0) for index in _as_list(episodes)]
    )
    window = None if window is None else check_integer("window", window, 1)
    videos = check_integer("videos", videos, 0)
    paths, opened = _list_paths(recordings), as_scene(scene)
    if (chosen or rename) and not any(path.is_dir() for path in paths):
        raise InputError("--episode and --rename are for LeRobot data sets, and these are joint logs.")
    manifest = place_robot_and_cameras(opened.folder, opened.manifest)
    with ExitStack() as stack:
        folder = None if out is None else Path(out).expanduser()
        draft = None if folder is None else stack.enter_context(open_draft_folder(folder, "replay"))
        advisor = Advisor(
            Path(scene).expanduser() if isinstance(scene, str | PathLike) else opened.folder, folder, draft
        )
        world = stack.enter_context(closing(World(opened.folder, manifest)))
        empty_world = stack.enter_context(closing(World(opened.folder, strip_geometry(manifest))))
        empty_world.stands.clear()
        sources = [_read_source(path, world, options, chosen) for path in paths]
        played = [recording for source in sources for recording in source.recordings]
        with_cameras = [number for number, recording in enumerate(played) if recording.cameras]
        filmed = with_cameras[:videos] if draft else []
        comparisons = [
            compare_recording(
                world, empty_world, recording, window or _count_window_steps(recording), number in filmed
            )
            for number, recording in enumerate(track(played, "Playing the recordings"))
        ]
        rig = CameraRig(opened.splats, world, None) if with_cameras else None
        with report_if_slow("Looking for what to calibrate"):
            findings = [*check_arm(empty_world, comparisons, advisor), *check_gripper(played)]
            findings += check_base_pose(world, played, advisor)
            if with_cameras:
                scanned_rig = CameraRig(opened.without_fill().splats, world, None)
                findings += check_cameras(world, scanned_rig, played, advisor)
        result = PlaybackResult(
            advisor.scene,
            world.robot.entry.model,
            world.robot.kinematics.names,
            comparisons,
            findings,
            {str(source.path): source.reading for source in sources},
            [describe_contacts(world, comparison) for comparison in comparisons],
            _list_notes(world, played, advisor),
        )
        if draft is not None:
            numbers = track(filmed, "Rendering the videos") if filmed else []
            clips = {n: list(write_videos(rig, comparisons[n], draft, n)) for n in numbers if rig}
            with report_if_slow("Writing the page"):
                write_report(result, clips, draft / "report.html")
            (draft / "replay.json").write_text(json.dumps(result.to_dict(), indent=2) + "\n")
    return result


def _as_list(given: object) -> list[object]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _check_gripper(gripper: object) -> tuple[float, float] | None:
    if gripper is None:
        return None
    ends = check_finite_array("gripper", gripper)
    if ends.shape != (2,) or ends[0] == ends[1]:
        raise InputError(f"gripper is {gripper!r:.60}. Give the open and the closed value, such as (100, 0).")
    return float(ends[0]), float(ends[1])


def _list_paths(recordings: object) -> list[Path]:
    """Return each data set and joint log once, with a folder of logs replaced by its files."""
    paths: list[Path] = []
    for given in _as_list(recordings):
        if not isinstance(given, str | PathLike):
            raise InputError(f"A recording is {given!r:.60}. Give the path of a data set or a joint log.")
        path = Path(given).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a LeRobot data set's folder, or a joint log.")
        is_log_folder = path.is_dir() and not (path / INFO_PATH).parent.exists()
        files = sorted(path.glob("[!.]*")) if is_log_folder else []
        paths += [file for file in files if file.name.lower().endswith(LOG_SUFFIXES)] or [path]
    if not paths:
        raise InputError("There is no recording. Give a LeRobot data set's folder, or a joint log.")
    return list(dict.fromkeys(paths))


def _read_source(
    path: Path, world: World, options: RealDataOptions, episodes: Sequence[int] | None
) -> Source:
    if path.is_dir():
        return read_dataset_source(path, world, options, episodes)
    return read_log_source(path, world.robot, options)


def _count_window_steps(recording: Recording) -> int:
    return max(1, round(DEFAULT_WINDOW_S * recording.control.rate))


def _list_notes(world: World, recordings: Sequence[Recording], advisor: Advisor) -> list[str]:
    notes = []
    seen = {name for recording in recordings for name in recording.cameras}
    if unseen := [camera.name for camera in world.manifest.cameras if camera.name not in seen]:
        notes.append(f"These cameras were not checked, for lack of recorded video: {', '.join(unseen)}.")
    if not seen:
        notes.append(
            "Without video, a joint's zero or sign that is wrong in both commands and readings may be missed."
        )
    if any(recording.control.space in ("joint_velocity", "tool_delta") for recording in recordings):
        notes.append("Errors of relative commands accumulate over a recording, so judge by the windows.")
    if advisor.unsaved:
        notes.append(f"Run this again with `-o {EXAMPLE_OUTPUT}` to save the files that these commands read.")
    return notes
