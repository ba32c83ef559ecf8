import cv2
import numpy as np
import pytest
from PIL import Image

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import look_at, make_pose
from reconstruct.scene.entities import ROBOT_KINDS, EntityTable
from reconstruct.scene.manifest import Camera, FittedIllumination, Robot
from reconstruct.scene.writer import write_manifest
from simbridge import load_scene
from simbridge.calibration.appearance_command import calibrate_appearance
from simbridge.rendering.robot_meshes import make_link_looks
from simbridge.robots.model import PANDA

CAMERA = Camera(
    name="fixed",
    mount="scene",
    mount_from_camera=look_at((0.1, -1.2, 0.7), (-0.15, 0, 0.35)),
    intrinsics=np.array([[480.0, 0, 239.5], [0, 480.0, 179.5], [0, 0, 1]]),
    width=480,
    height=360,
    calibrated=True,
)
PHOTOGRAPHED, OTHER = (0, -0.3, 0, -2.0, 0, 1.8, 0.8), (-0.8, 0.3, 0.5, -1.4, 1.0, 2.4, 0)
TRUE_LIGHT = FittedIllumination(
    to_lamp=[0.5, -0.5, 0.7],
    to_sky=[0, 0, 1],
    lamp=[0.35] * 3,
    sky=[0.3] * 3,
    ground=[0.1] * 3,
    lamp_radius=0.3,
)


def render(scene, joints):
    robot = scene.manifest.robot
    entities = EntityTable(scene.folder, scene.manifest, {"panda": (robot, PANDA.tree)})
    links = PANDA.tree.base_from_links(dict(zip(PANDA.joint_names, joints, strict=True)))
    moved = {each.index: robot.scene_from_base @ links[each.link] for each in entities.of_kind(*ROBOT_KINDS)}
    bodies = scene.splats.add_entities(make_link_looks(entities, scene.splats.illumination))
    lens = np.array(CAMERA.intrinsics), np.array(CAMERA.mount_from_camera), CAMERA.width, CAMERA.height
    return bodies.render(*lens, entities.poses(moved)[None])[0]


@pytest.mark.slow
def test_one_shifted_photo_with_a_box_and_a_cable_in_it_gives_the_look_in_another_posture(scene_of, tmp_path):
    plain = scene_of({})
    robot = Robot(model="panda", scene_from_base=make_pose(None, (-0.4, 0, 0)), source="measured")
    manifest = plain.manifest.model_copy(update={"robot": robot, "cameras": [CAMERA]})
    colors = {link: {"#ffffff": [0.9, 0.5, 0.2]} for link in PANDA.tree.links}
    colors["panda_link3"] = {"#ffffff": [0.2, 0.6, 0.3]}
    painted = {"robot": robot.model_copy(update={"colors": colors}), "illumination": TRUE_LIGHT}
    write_manifest(plain.folder, manifest.model_copy(update=painted))
    real = load_scene(plain.folder, "cpu")
    seen, expected = render(real, PHOTOGRAPHED), render(real, OTHER)
    photo = np.roll(seen.rgb, (3, -5), axis=(0, 1))
    rows, columns = np.nonzero(seen.ids == 1)  # A box hides the base.
    photo[rows.min() : rows.max() + 20, columns.min() - 20 : columns.max() + 20] = (40, 60, 200)
    cv2.line(photo, (100, 260), (300, 60), (10, 10, 10), 4)
    Image.fromarray(photo).save(tmp_path / "photo.jpg", quality=90)
    write_manifest(plain.folder, manifest)
    before = render(load_scene(plain.folder, "cpu"), OTHER)

    def calibrate(joints):
        return calibrate_appearance(
            plain.folder, tmp_path / "photo.jpg", ",".join(map(str, joints)), "fixed", None
        )

    with pytest.raises(InputError, match="does not show the robot"):
        calibrate((1.2, 1.0, 0, -0.4, 0, 1.0, 0))
    result = calibrate(PHOTOGRAPHED)
    assert result["shift_px"] == pytest.approx([-5, 3], abs=1) and list(result["link_colors"]) == [
        "panda_link3"
    ]
    after = render(load_scene(plain.folder, "cpu"), OTHER)
    errors = [np.abs(view.rgb.astype(int) - expected.rgb) for view in (before, after)]
    assert errors[1][expected.ids > 0].mean() < 4 < 20 < errors[0][expected.ids > 0].mean()
    assert errors[1][expected.ids == 1].mean() < 6
