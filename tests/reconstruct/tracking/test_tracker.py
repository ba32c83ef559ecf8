import numpy as np
import pytest
from PIL import Image

from reconstruct import InputError, read_scan
from reconstruct.core.transforms import look_at
from reconstruct.tracking.icp_odometry import IcpResult
from reconstruct.tracking.pose_graph import PoseEdge, compute_edge_errors, optimize_pose_graph
from reconstruct.tracking.tracker import track_scan
from reconstruct.tracking.twists import twist_to_pose
from tests.reconstruct.scans import writers
from tests.reconstruct.stages import block, clutter, orbit, trajectory_error, write_scan


def track(folder, depth=0.5, passive=()):
    """The tracked scan, the numbers of its frames, and its error against the poses in the files."""
    given = read_scan(folder, poses="world-from-camera")
    scan, times = (
        track_scan(read_scan(folder, poses="track"), depth, passive),
        [f.timestamp for f in given.stored],
    )
    kept = [times.index(frame.timestamp) for frame in scan.stored]
    return scan, kept, trajectory_error(scan.poses, given.poses[kept])


def spoil(folder, indices):
    """As if a hand covered the camera."""
    for index in indices:
        Image.new("RGB", (240, 180), (60, 30, 20)).save(folder / f"frame-{index:06d}.color.png")
        writers.save_depth(folder / f"frame-{index:06d}.depth.png", np.full((180, 240), 150))


@pytest.mark.slow
@pytest.mark.parametrize("passive", [(), (4, 12, 20, 28)])
def test_an_orbit_is_tracked_closely(orbit_folder, passive):
    scan, kept, error = track(orbit_folder, passive=passive)
    assert (len(kept), scan.warnings, scan.tracked) == (30, [], True)
    assert error < 0.0015


@pytest.mark.slow
def test_spoiled_frames_are_reported_and_the_track_goes_on(orbit_folder):
    spoil(orbit_folder, [9, 10, 21])
    scan, kept, error = track(orbit_folder)
    assert set(range(30)) - set(kept) == {9, 10, 21} and "(9 to 10, 21)" in scan.warnings[0].text
    assert error < 0.0015


@pytest.mark.slow
def test_a_track_that_is_lost_for_long_is_joined_where_the_loop_closes(orbit_folder):
    spoil(orbit_folder, range(10, 18))
    _, kept, error = track(orbit_folder)
    assert set(range(30)) - set(kept) == set(range(10, 18))
    assert error < 0.0015


def test_a_bare_wall_is_refused_and_not_guessed(tmp_path):
    folder, random = writers.frame_files(tmp_path / "scan"), np.random.default_rng(0)
    for index in range(8):
        writers.save_depth(folder / f"frame-{index:06d}.depth.png", random.normal(800, 1.5, (48, 64)))
        writers.save_color(
            folder / f"frame-{index:06d}.color.png", random.normal(128, 2, (48, 64, 3)).astype("u1")
        )
    with pytest.raises(InputError, match="only 1 of its 8 frames"):
        track_scan(read_scan(folder, poses="track"), 0.8)


def test_closing_a_loop_spreads_the_drift_and_a_false_link_is_ignored():
    true, drift = np.array(orbit(24, elevations=(45,))), twist_to_pose(np.array([0.002, 0, 0, 0, 0.004, 0]))
    steps = [np.linalg.solve(true[k - 1], true[k]) @ drift for k in range(24)]
    chained = np.array([np.linalg.multi_dot([np.eye(4), true[0], *steps[1 : k + 1]]) for k in range(24)])
    links = [PoseEdge(k, (k - 1) % 24, IcpResult(steps[k], 1e5 * np.eye(6), None)) for k in range(24)]
    links.append(PoseEdge(6, 5, IcpResult(twist_to_pose(np.full(6, 0.3)), 1e4 * np.eye(6), None)))
    before, after = (
        np.abs(compute_edge_errors(poses, links[:-1])).max()
        for poses in (chained, optimize_pose_graph(chained, links, np.full(6, 1e-3)))
    )
    assert before > 0.04 and after < 0.006


@pytest.mark.slow
def test_the_real_box_is_tracked_within_15_mm_across_a_jump(real_data, tmp_path):
    files = sorted((real_data / "scans" / "box").rglob("*.*"))
    cut = [path.name.partition(".")[0] for path in files if "pose" in path.name][15:32]
    for path in (path for path in files if path.name.partition(".")[0] not in cut):
        (tmp_path / path.name).symlink_to(path)
    _, kept, error = track(tmp_path, depth=0.4)
    assert len(kept) == 33 and error < 0.015


@pytest.mark.slow
def test_frames_with_depth_alone_are_placed_by_what_stands_on_the_table(orbit_folder):
    for number, path in enumerate(sorted(orbit_folder.glob("*.color.png"))):
        if number % 3:
            path.unlink()
    _, kept, error = track(orbit_folder)
    assert len(kept) == 30 and error < 0.002


@pytest.mark.slow
def test_a_wrong_focal_length_draws_a_warning(orbit_folder):
    scan = track_scan(read_scan(orbit_folder, poses="track", intrinsics=(300, 300, 119.5, 89.5)), 0.5)
    assert "shorter focal length" in scan.warnings[0].text


def scan_checkered_mat(folder, places):
    """Look down on 40 mm squares from each place along x. Blocks stand on the mat only where it begins."""
    squares = [
        block((0.04, 0.04, 0.0002), (0.04 * column, 0.04 * row, 0), (0.1, 0.1, 0.1))
        for column in range(-10, 45)
        for row in range(-8, 9)
        if (column + row) % 2
    ]
    things = [block((4, 2, 0.02), (0.7, 0, -0.02), (0.9, 0.9, 0.9)), *squares, *clutter()[2:]]
    poses = [look_at((x, -0.1, 0.45), (x, 0, 0)) for x in places]
    return write_scan(folder, things, poses)


@pytest.mark.slow
def test_a_sudden_move_over_a_checkered_mat_loses_the_track_and_does_not_slip(tmp_path):
    steady = 0.025 * np.arange(24)
    scan, kept, error = track(scan_checkered_mat(tmp_path / "scan", [*steady, *(0.665 + steady[:6])]), 0.46)
    assert kept == list(range(24)) and "(24 to 29)" in scan.warnings[-1].text
    assert error < 0.002
