import json
import shutil

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.linalg import null_space

import reconstruct
import simbridge
from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.core.transforms import invert, look_at, make_pose, rotation_about_z, transform_points
from reconstruct.scene.manifest import Light
from reconstruct.scene.reader import read_manifest, read_triangles
from reconstruct.scene.urdf import read_urdf
from reconstruct.scene.writer import write_manifest
from reconstruct.splats.presets import QUALITY_PRESETS, QualityPreset
from simbridge.calibration.commands import calibrate_robot
from simbridge.calibration.joint_angles import read_postures
from simbridge.core.poses import compute_pose_delta
from tests.reconstruct import stages
from tests.simbridge.cli.commands import run
from tests.simbridge.models import write_arm
from tests.simbridge.scenes import Thing, block, write_scene

BASE = make_pose(rotation_about_z(0.7), (-0.2, -0.12, 0))
POSTURES = np.array(
    [(0, 0.3, 1.5, 0, 1, 0, 0), (0.8, 0.1, 1.1, 0.5, 0.6, 0, 0), (-0.7, 0.6, 1.2, 0, 1.2, 1, 0)]
)
CLUTTER = [*stages.table(), stages.block((0.07, 0.06, 0.07), (0.15, -0.1, 0))]


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm"))


def make_shapes_with_arm(arm, angles):
    tree = read_urdf(arm.with_suffix(".urdf"))
    poses = tree.base_from_links(dict(zip(tree.free_joints, angles, strict=True)))
    meshes = [
        mesh.apply_transform(BASE @ pose)
        for name, pose in poses.items()
        for mesh in read_link_meshes(tree, name)
    ]
    return [*CLUTTER, (trimesh.util.concatenate(meshes), stages.BLUE)]


def measure_pose_errors(found, true):
    change = compute_pose_delta(np.array(found), true)
    return np.linalg.norm(change[:3]), np.degrees(np.linalg.norm(change[3:]))


def format_joints(rows):
    return "\n".join(",".join(map(str, row)) for row in rows)


def write_joints(folder, postures):
    (folder / "joints.csv").write_text(format_joints(postures))
    return folder / "joints.csv"


@pytest.fixture(scope="module")
def views(arm, tmp_path_factory):
    """The folder of a fixed camera's views, and the base's true pose in that camera."""
    folder, camera = tmp_path_factory.mktemp("views"), look_at((0.5, -0.8, 0.6), (0, 0, 0.25))
    for number, angles in enumerate(POSTURES):
        one = stages.write_scan(
            tmp_path_factory.mktemp("one") / "scan", make_shapes_with_arm(arm, angles), [camera]
        )
        for kind in ("color", "depth"):
            Image.open(one / f"frame-000000.{kind}.png").save(folder / f"{kind}_{3 * number}.png")
    np.savetxt(folder / "intrinsics.txt", stages.INTRINSICS)
    return folder, invert(camera) @ BASE


@pytest.mark.slow
def test_the_base_is_found_in_a_fixed_cameras_views(arm, views, tmp_path):
    header = "frame,pan,shoulder,elbow,twist,bend,turn,jaw\n"
    rows = [(3 * number, *np.degrees(angles)) for number, angles in enumerate(POSTURES)]
    (tmp_path / "joints.csv").write_text(header + format_joints(rows[::-1]))
    result = run(
        "calibrate",
        "robot",
        views[0],
        "--robot",
        arm,
        "--joints",
        tmp_path / "joints.csv",
        "--degrees",
        "--json",
    )
    result = json.loads(result.stdout)
    assert (
        np.less(measure_pose_errors(result["camera_from_base"], views[1]), (0.005, 0.5)).all()
        and result["residual_m"] < 0.004
    )


@pytest.mark.slow
def test_wrong_joint_angles_are_refused(arm, views, tmp_path):
    with pytest.raises(simbridge.InputError, match="fits nowhere"):
        calibrate_robot(views[0], str(arm), str(write_joints(tmp_path, POSTURES[[1, 2, 0]])), None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 90 45", "--degrees"),
        ("pan,sholder\n0,1", "Did you mean 'shoulder'"),
        ("pan,elbow\n0", "rows of 2"),
        ("", "rows"),
    ],
)
def test_a_wrong_table_of_joints_is_refused(arm, tmp_path, text, message):
    (tmp_path / "joints.csv").write_text(text)
    with pytest.raises(simbridge.InputError, match=message):
        read_postures(str(tmp_path / "joints.csv"), read_urdf(arm.with_suffix(".urdf")))


@pytest.fixture(scope="module")
def built_with_arm(arm, tmp_path_factory):
    """A scan of the arm on a table, and the scene built from it."""
    home = tmp_path_factory.mktemp("built")
    cameras = stages.orbit(16, 0.95, (25, 55), target=(0, 0, 0.15))
    scan = stages.write_scan(home / "scan", make_shapes_with_arm(arm, POSTURES[0]), cameras, reach=1.5)
    preset = QualityPreset(steps=40, max_splats=40_000, longest_side=240, sh_degree=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(QUALITY_PRESETS, "short", preset)
        return scan, reconstruct.build(scan, home / "scene", "short", segmenter="geometry")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["scan", "scene"])
def test_a_scanned_robot_leaves_the_scene_and_its_splats_follow_its_links(
    arm, built_with_arm, tmp_path, open_env, source
):
    scan, built = built_with_arm
    folder = shutil.copytree(built, tmp_path / "scene")
    result = calibrate_robot(
        scan if source == "scan" else folder, str(arm), format_joints(POSTURES[:1]), folder
    )
    scene = simbridge.load_scene(folder)
    scene_from_stage = scene.manifest.scene_from_scan @ stages.SCAN_FROM_STAGE
    assert result["taken_out_of_scene"] and len(scene.manifest.objects) == 1
    assert np.less(
        measure_pose_errors(scene.manifest.robot.scene_from_base, scene_from_stage @ BASE), (0.005, 0.7)
    ).all()
    if scene.manifest.background.collision:
        left = transform_points(
            invert(scene_from_stage), read_triangles(folder / scene.manifest.background.collision).vertices
        )
        assert left[:, 2].max() < 0.02

    def blue(rgb):
        return rgb[..., 2] > 2.0 * rgb[..., 0] + 30

    camera, env = scene.manifest.scan_cameras[0], open_env(scene, "reach")
    photo = blue(reconstruct.read_scan(scan)[0].color)
    assert (
        blue(scene.render(camera.intrinsics, camera.mount_from_camera, 240, 180).rgb).sum()
        < 0.02 * photo.sum()
    )
    env.reset(seed=0)
    overlaps = []
    for angles in POSTURES[:2]:
        env.world.robot.teleport(angles[:6], 0.03)
        drawn = blue(env.rig.render(camera, [env.snapshot()]).rgb[0])
        overlaps.append((drawn & photo).sum() / (drawn | photo).sum())
    assert overlaps[0] > 0.7 > 0.5 > overlaps[1]


def sample_round_lamp(direction, distance, radius):
    """Points spread evenly over a disc that faces the origin."""
    turns = np.arange(24) + 0.5
    disc = np.sqrt(turns / len(turns)) * [np.cos(2.4 * turns), np.sin(2.4 * turns)]
    return distance * (direction + radius * (null_space([direction]) @ disc).T)


@pytest.mark.slow
@pytest.mark.parametrize(("distance", "radius"), [(1.2, 0.15), (1000.0, 0.0), (None, None)])
def test_the_robots_shadow_shows_how_near_and_wide_a_lamp_is(arm, tmp_path, distance, radius):
    direction, things = np.array([-0.36, -0.48, 0.8]), {"box": Thing(block(0.07, 0.06, 0.07), (0.15, -0.1))}
    folder, scan = write_scene(tmp_path / "scene", things, table=(0.8, 0.6)), tmp_path / "views"
    light = Light(
        to_lamp=[-0.32, -0.51, 0.8],
        lamp_radius=0.08,
        lamp_share=[0.6] * 3,
        sky_share=[0] * 3,
        source="identified",
    )
    manifest = read_manifest(folder)
    origin = manifest.built_from.model_copy(update={"scan_name": "views", "frames": 3, "poses": "given"})
    scene_from_scan = invert(stages.SCAN_FROM_STAGE).tolist()
    write_manifest(
        folder,
        manifest.model_copy(
            update={"light": light, "built_from": origin, "scene_from_scan": scene_from_scan}
        ),
    )
    scan.mkdir()
    lamp = None if distance is None else sample_round_lamp(direction, distance, radius)
    for number, (angles, x) in enumerate(zip(POSTURES, (0.5, 0.3, 0.1), strict=True)):
        camera = look_at((x, -0.7, 0.8), (0, 0, 0.15))
        one = stages.write_scan(
            tmp_path / f"{number}", make_shapes_with_arm(arm, angles), [camera], lamp=lamp
        )
        for path in one.iterdir():
            path.replace(scan / path.name.replace("000000", f"{number:06d}"))
    result = calibrate_robot(scan, str(arm), str(write_joints(tmp_path, POSTURES)), folder)
    found = read_manifest(folder).light
    assert (found.lamp_distance, found != light) == (result["lamp_distance_m"], result["lamp_refitted"])
    if distance is None:
        assert found == light
    else:
        assert found.lamp_distance == (pytest.approx(distance, rel=0.15) if distance < 10 else None)
        # Pixels blur a hard edge, and overlapping hulls widen a soft one. The stored radius is farther off.
        assert found.lamp_radius == pytest.approx(radius, abs=0.05)
        assert np.dot(found.to_lamp, direction) > np.cos(np.radians(2.5))


@pytest.mark.slow
def test_the_real_xarm7_is_found_without_its_masks(real_data):
    views = real_data / "robot_views" / "xarm7"
    result = calibrate_robot(
        views, str(real_data / "robots/xarm7/xarm7.urdf"), str(views / "joints.csv"), None
    )
    reference = invert(np.loadtxt(views / "reference_base_from_camera.txt"))
    assert np.less(measure_pose_errors(result["camera_from_base"], reference), (0.015, 2)).all()
