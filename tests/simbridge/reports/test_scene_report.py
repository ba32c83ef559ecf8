import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from reconstruct.core.transforms import look_at, make_pose, rotation_about_z
from reconstruct.scene.manifest import Camera, PhysicalValue, Quality
from simbridge import load_scene
from simbridge.placement import place_robot_and_cameras
from simbridge.reports.scene_report import write_scene_report
from tests.simbridge import scenes
from tests.simbridge.reports.pages import read_page

TIMES = "\N{MULTIPLICATION SIGN}"
THINGS = {
    "box": scenes.Thing(scenes.block(0.07, 0.045, 0.05), (0.0, -0.15), 0.4, scenes.RED),
    "cup": scenes.Thing(scenes.vessel(0.035, 0.035, 0.08), (0.0, 0.15), 0.0, scenes.BLUE),
}


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return load_scene(scenes.write_scene(tmp_path_factory.mktemp("scene"), THINGS), "cpu")


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    return load_scene(scenes.write_scene(tmp_path_factory.mktemp("empty"), {}), "cpu")


@pytest.fixture(scope="module")
def page(scene):
    return report(replace(scene, manifest=place_robot_and_cameras(scene.folder, scene.manifest)))


def report(scene, **changes):
    write_scene_report(replace(scene, manifest=scene.manifest.model_copy(update=changes)))
    return read_page(scene.folder / "report.html")


def camera(scene_from_camera, intrinsics=scenes.INTRINSICS, width=160, height=120):
    fields = {"mount_from_camera": scene_from_camera, "intrinsics": intrinsics}
    return Camera(name="scan", mount="scene", width=width, height=height, **fields)


def measure_color_fraction(pixels, color):
    return (np.abs(pixels / 255 - color).max(axis=2) < 0.1).mean()


def test_the_page_holds_all_it_shows_and_names_no_local_path(scene, page):
    assert page.all("img") and not page.addresses()
    assert "url(" not in page.all("style")[0].text
    assert str(scene.folder) not in page.text
    assert page.section("warnings") is None


def test_the_tables_give_each_object_and_the_support_with_what_is_assumed(page):
    box, cup = page.section("objects").rows()
    assert box == [
        "box",
        "",
        "1 piece",
        f"7.0 {TIMES} 4.5 {TIMES} 5.0",
        "0.0788 assumed",
        "0.6 assumed",
        "not scanned",
    ]
    assert cup[:3] == ["cup", "", "13 pieces"]
    assert page.section("supports").rows() == [
        ["table", "", f"100.0 {TIMES} 100.0", "0.0", "0.8 assumed", "0.1 assumed"]
    ]


def find_overviews(page):
    return [picture for picture in page.all("svg") if picture.all("image")]


@pytest.mark.slow
def test_an_assumed_mass_has_its_range_and_a_support_its_outline(scene):
    box, cup = scene.manifest.objects
    guessed = box.model_copy(update={"mass": PhysicalValue[float](value=0.2, range=[0.0761, 0.553])})
    table = scene.manifest.supports[0].model_copy(update={"outline": [[-0.5, -0.5], [0.5, -0.5], [0, 0.5]]})
    page = report(scene, objects=[guessed, cup], supports=[table])
    assert page.section("objects").rows()[0][4] == "0.2 assumed 0.076 to 0.55"
    (path,) = page.section("supports").all("path")
    assert path.attributes["d"].startswith("M-0.5000,0.5000 0.5000,0.5000 0.0000,-0.5000")


@pytest.mark.slow
def test_a_measured_value_is_not_marked_assumed(scene):
    box, cup = scene.manifest.objects
    weighed = box.model_copy(update={"mass": PhysicalValue[float](value=1234.5, source="measured")})
    row = report(scene, objects=[weighed, cup]).section("objects").rows()[0]
    assert row[4:6] == ["1230 measured", "0.6 assumed"]


def test_each_outline_surrounds_the_object_that_it_names(page):
    (picture,) = find_overviews(page)
    pixels = picture.all("image")[0].pixels
    assert [label.text for label in picture.all("text")] == list(THINGS)
    for path, thing in zip(picture.all("path"), THINGS.values(), strict=True):
        corners = np.array(re.findall(r"(\d+),(\d+)", path.attributes["d"]), int)
        rows, columns = np.nonzero(np.abs(pixels / 255 - thing.color).max(axis=2) < 0.2)
        assert corners.min(axis=0) == pytest.approx((columns.min(), rows.min()), abs=4)
        assert corners.max(axis=0) == pytest.approx((columns.max(), rows.max()), abs=4)


def test_a_closeup_shows_its_object_alone(page):
    box, box_pieces, cup, _ = (image.pixels for image in page.section("objects").all("img"))
    assert measure_color_fraction(box, scenes.RED) > 0.2 and measure_color_fraction(cup, scenes.BLUE) > 0.2
    assert measure_color_fraction(box, scenes.GREY) < 0.01
    looks, collides = (np.abs(image - image[0, 0]).max(axis=2) > 40 for image in (box, box_pieces))
    assert (looks & collides).sum() > 0.7 * (looks | collides).sum()


def test_the_robot_shows_in_its_own_cameras(page):
    section = page.section("robot")
    assert [title.all("code")[0].text for title in section.all("h3")] == ["rgb_fixed", "rgb_wrist"]
    assert [each.text.split(":")[0] for each in section.all("figcaption")] == ["Start", "Grasp", "End"] * 2
    for image in section.all("img")[::2]:
        pixels = image.pixels
        # The robot is gray in this dim light, but not the table's one gray.
        unlike_table = np.abs(pixels.mean(axis=2) - 255 * scenes.GREY[0]) > 2
        assert (unlike_table & (np.ptp(pixels, axis=2) < 10)).mean() > 0.01


def test_a_bare_scene_says_what_it_lacks(empty):
    page = report(empty, scan_cameras=[])
    assert "no movable object" in page.section("objects").text
    assert "no robot" in page.section("robot").text
    assert "too few color frames" in page.section("fidelity").text
    assert [value.text for value in page.all("dd")].count("not measured") == 3
    assert "None" not in page.text
    assert measure_color_fraction(page.all("image")[0].pixels, scenes.GREY) > 0.3


@pytest.mark.slow
@pytest.mark.parametrize(("hold_out", "fate"), [(True, "never used"), (False, "used those frames after")])
def test_the_metrics_say_whether_their_frames_were_used_later(empty, hold_out, fate):
    quality = Quality(
        held_out_frames=5, psnr_db=27.34, median_depth_error_m=0.00126, perceptual_distance=0.1234
    )
    origin = empty.manifest.built_from.model_copy(update={"hold_out": hold_out})
    page = report(empty, quality=quality, built_from=origin)
    assert "27.3 dB" in page.text and "1.3 mm" in page.text and "0.123" in page.text
    assert fate in page.section("fidelity").text and "5 frames" in page.section("fidelity").text


@pytest.mark.slow
def test_odd_names_and_warnings_arrive_as_text(scene):
    names = ['<b>"mug" & {{ 1 }}', "茶碗 $x$ ü"]
    objects = [e.model_copy(update={"name": n}) for e, n in zip(scene.manifest.objects, names, strict=True)]
    origin = scene.manifest.built_from.model_copy(update={"scan_name": "</title>Ω's <i>"})
    page = report(scene, objects=objects, built_from=origin, quality=Quality(warnings=["Depth <u> 1 m."]))
    assert [row[0] for row in page.section("objects").rows()] == names
    assert [each.text for each in page.all("text") if each.attributes.get("class") == "label"] == names
    assert page.all("h1")[0].text == origin.scan_name
    assert [item.text for item in page.section("warnings").all("li")] == ["Depth <u> 1 m."]


@pytest.mark.slow
@pytest.mark.parametrize("turns", range(4))
def test_a_portrait_camera_is_shown_upright_however_its_frames_are_stored(scene, turns):
    upright = look_at((0.7, 0.0, 0.3), (0, 0, 0))
    focal, middle, size = [200.0, 220.0], [50.0, 90.0], [120, 160]
    expected = scene.render([[800, 0, 201.5], [0, 880, 361.5], [0, 0, 1]], upright, 480, 640).rgb
    for _ in range(turns):  # Clockwise.
        focal, middle, size = focal[::-1], [size[1] - 1 - middle[1], middle[0]], size[::-1]
    intrinsics = [[focal[0], 0, middle[0]], [0, focal[1], middle[1]], [0, 0, 1]]
    stored = camera(upright @ make_pose(rotation_about_z(-turns * np.pi / 2)), intrinsics, *size)
    (image,) = report(scene, scan_cameras=[stored]).section("gallery").all("img")
    assert np.abs(image.pixels - expected).mean() < 1


@pytest.mark.slow
def test_objects_that_no_one_camera_sees_get_a_picture_each(scene):
    close_ups = [camera(look_at((0.2, y, 0.25), (0, y, 0))) for y in (-0.15, 0.15)]
    skywards = camera(look_at((0, 0, 1), (1, 0, 2)))
    pictures = find_overviews(report(scene, scan_cameras=[skywards, *close_ups]))
    assert sorted([label.text for label in each.all("text")] for each in pictures) == [["box"], ["cup"]]


@pytest.mark.slow
def test_a_browser_shows_the_grade_and_each_photo_beside_its_render(scene, tab):
    held_out = scene.manifest.scan_cameras[0].model_copy(update={"photo": "photo.jpg"})
    Image.new("RGB", (160, 120), (0, 200, 0)).save(scene.folder / "photo.jpg")
    scene = replace(scene, manifest=place_robot_and_cameras(scene.folder, scene.manifest))
    photo, render = report(scene, held_out_cameras=[held_out]).section("photos").all("img")
    assert (
        measure_color_fraction(photo.pixels, (0, 0.8, 0)) == 1
        and measure_color_fraction(render.pixels, scenes.RED) > 0.005
    )
    tab.goto((scene.folder / "report.html").as_uri())
    assert tab.locator("#grade h2").inner_text() == "Grade: poor" and "Weigh box and cup" in tab.inner_text(
        "#grade"
    )
    left, right = (image.bounding_box() for image in tab.locator("#photos img").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert tab.locator("#robot .hatched:visible").count() == 6 and not tab.locator(".plain:visible").count()
    tab.uncheck("#hatch")
    assert tab.locator("#robot .plain:visible").count() == 6 and not tab.locator(".hatched:visible").count()
    for width in (1200, 380):
        tab.set_viewport_size({"width": width, "height": 700})
        assert tab.evaluate("document.documentElement.scrollWidth") == width
