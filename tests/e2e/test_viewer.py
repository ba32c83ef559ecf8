import re
import socket
import time
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import simbridge
from reconstruct.core.transforms import invert, look_at, transform_points
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.scene.splat_ply import write_ply
from reconstruct.scene.writer import write_manifest
from reconstruct.segmentation.sam import SAM_WEIGHTS
from simbridge.evaluation.outputs import write_outputs
from simbridge.placement import place_robot_and_cameras
from simbridge.robots.model import PANDA
from simbridge.rollout.replays import read_replay
from simbridge.viewer.selection import MAGENTA
from simbridge.viewer.server import VIEW_FIELD_OF_VIEW_RAD, choose_initial_view
from tests.simbridge.cli.commands import ENVIRONMENT, start
from tests.simbridge.editing import test_extract
from tests.simbridge.scenes import Thing, block

BOX = {"box": Thing(block(0.06, 0.06, 0.1))}
OVERLAYS = ("Robot", "Labels", "Cameras", "Camera images")
TIMEOUT_S = 300


@pytest.fixture
def scene(scene_of):
    """Without a GPU, the robot's own splats would take seconds to draw in each frame, so it has few."""
    scene = scene_of(BOX, table=(0.5, 0.5))
    manifest = place_robot_and_cameras(scene.folder, scene.manifest)
    write_ply(
        scene.folder / "link.ply", make_disc_splats(np.zeros((1, 3)), np.eye(3)[:1], np.zeros((1, 3)), 0.01)
    )
    robot = manifest.robot.model_copy(update={"splats": dict.fromkeys(PANDA.tree.links, "link.ply")})
    write_manifest(scene.folder, manifest.model_copy(update={"robot": robot}))
    return simbridge.load_scene(scene.folder)


@contextmanager
def open_viewer(tab, *arguments, hidden=OVERLAYS):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with start("view", *arguments, "--port", str(port)) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            listening = [
                each.laddr.ip
                for each in psutil.Process(process.pid).net_connections()
                if each.status == "LISTEN"
            ]
            assert listening == ["127.0.0.1"]
            tab.add_init_script(path=Path(__file__).with_name("draw_on_request.js"))
            tab.goto(re.search(r"http\S+", line)[0])
            for layer in hidden:
                tab.get_by_label(layer, exact=True).uncheck()
            yield
        finally:
            process.kill()


def wait_until(look, condition):
    """Return the first result of `look` that meets the condition."""
    deadline = time.monotonic() + TIMEOUT_S
    while not condition(result := look()):
        assert time.monotonic() < deadline, "The page never showed it."
    return result


def wait_for_screenshot(tab, condition):
    """Return the first screenshot of the scene, left of the panel, that meets the condition."""

    def look():
        tab.evaluate("window.wantsFrame = true")
        tab.wait_for_function("!window.wantsFrame")
        return np.array(Image.open(BytesIO(tab.screenshot())).convert("RGB")).astype(int)[:, :560]

    return wait_until(look, condition)


def wait_for_red_rows(tab, condition=lambda rows: True):
    """Wait until the box shows, in rows of pixels that meet the condition, and return those."""

    def shows(pixels):
        return len(red := find_red_pixels(pixels)) > 100 and condition(red[:, 0])

    return find_red_pixels(wait_for_screenshot(tab, shows))[:, 0]


def project(tab, manifest, point):
    """Return the place in the window at which the first view shows a point."""
    width, height = tab.viewport_size.values()
    x, y, z = transform_points(invert(look_at(*choose_initial_view(manifest))), np.array(point))
    focal = height / 2 / np.tan(VIEW_FIELD_OF_VIEW_RAD / 2)
    return width / 2 + focal * x / z, height / 2 + focal * y / z


def click_in_scene(tab, place, selected):
    tab.mouse.click(*place)
    tab.get_by_text(f"Selected: {selected}").wait_for()


def press(tab, button, report, **fields):
    for label, text in fields.items():
        # viser does not link a text field to its label.
        tab.get_by_text(label.replace("_", " "), exact=True).locator("xpath=following::input[1]").fill(text)
    tab.get_by_role("button", name=button, exact=True).click()
    tab.get_by_text(report).wait_for()


def find_red_pixels(pixels):
    return np.argwhere((pixels[..., 0] > 170) & (pixels[..., 1:].max(axis=2) < 90))


def count_yellow_pixels(pixels):
    return np.sum((pixels[..., 1] > pixels[..., 2] + 70) & (pixels[..., 1] > 0.75 * pixels[..., 0]))


def test_the_page_shows_splats_and_shapes_and_runs_physics(scene, tab):
    scene.manifest.objects[0].scene_from_object[2][3] = 0.15
    write_manifest(scene.folder, scene.manifest)
    with open_viewer(tab, scene.folder):
        aloft = wait_for_red_rows(tab).mean()
        tab.get_by_label("Run").check()
        wait_for_red_rows(tab, lambda rows: rows.mean() > aloft + 20)
        tab.get_by_label("Splats").uncheck()
        without = count_yellow_pixels(
            wait_for_screenshot(tab, lambda pixels: len(find_red_pixels(pixels)) < 10)
        )
        tab.get_by_label("Collision shapes").check()
        wait_for_screenshot(tab, lambda pixels: count_yellow_pixels(pixels) > 2 * without + 200)


def test_a_stored_episode_is_replayed(scene, tab, tmp_path, open_env):
    write_outputs(simbridge.evaluate(scene, "lift", ["expert"], 1), tmp_path, videos=0)
    episode, env = tmp_path / "replays" / "expert-000-success.json", open_env(scene, "lift")
    env.reset(seed=read_replay(episode).seed)
    bottom = project(tab, scene.manifest, env.world.scene_from_object(0)[:3, 3])[1]
    with open_viewer(tab, scene.folder, "--replay", episode):
        tab.get_by_label("Play").uncheck()
        assert "success" in tab.get_by_text("lift, seed").inner_text()
        tab.get_by_role("slider").press("Home")
        wait_for_red_rows(tab, lambda rows: rows.max() > bottom)
        tab.get_by_role("slider").press("End")
        wait_for_red_rows(tab, lambda rows: rows.max() < bottom - 10)


def test_clicks_set_up_a_scene_and_edit_applies_the_saved_file(tab, tmp_path, monkeypatch):
    monkeypatch.delitem(ENVIRONMENT, SAM_WEIGHTS.variable, raising=False)  # Geometry alone is much faster.
    monkeypatch.setitem(ENVIRONMENT, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setitem(ENVIRONMENT, "HF_HUB_OFFLINE", "1")
    folder = test_extract.write_scene(tmp_path / "scene", {"box": Thing(block(0.06, 0.06, 0.1), (0, -0.08))})
    manifest = place_robot_and_cameras(folder, read_manifest(folder))
    # From here, the panels cover none of the points that are clicked.
    manifest.cameras[0].mount_from_camera[:] = look_at((0.17, -0.56, 0.6), (0, 0, 0)).tolist()
    write_manifest(folder, manifest)
    stored = (folder / "scene.json").read_bytes()
    image = tab.get_by_text("fixed", exact=True).locator("..").locator("img")
    with open_viewer(tab, folder, hidden=["Robot", "Cameras"]):
        wait_for_red_rows(tab)
        click_in_scene(tab, project(tab, manifest, (0, -0.08, 0.03)), "box")
        wait_for_screenshot(tab, lambda pixels: np.sum(np.abs(pixels - MAGENTA).max(axis=2) < 60) > 50)
        press(tab, "Rename", "'<b>{1}</b>' cannot be used", Name="<b>{1}</b>")
        press(tab, "Split", "Split box into jar and top.", First_piece="jar", Second_piece="top")
        click_in_scene(tab, project(tab, manifest, (0, -0.08, 0.1)), "top")
        press(tab, "Rename", "Renamed top to __lid__.", Name="__lid__")
        press(tab, "Drop object", "Dropped __lid__.")
        press(tab, "Undo", "Took back")
        click_in_scene(tab, project(tab, manifest, (0.1, 0.1, 0.06)), "the background")
        press(tab, "Extract", "Extracted cheese.", New_object="cheese")

        tab.get_by_role("tab", name="Robot's base").click()
        click_in_scene(tab, project(tab, manifest, (-1.05, 0.8, 0)), "(-1.")
        press(tab, "Stand here", "The robot cannot reach jar")
        click_in_scene(tab, project(tab, manifest, (-0.42, 0.3, 0)), "(-0.")
        press(tab, "Stand here", "Placed the robot.")
        tab.get_by_text("The robot cannot reach").wait_for(state="hidden")

        tab.get_by_role("tab", name="Cameras").click()
        click_in_scene(tab, project(tab, manifest, (0.2, -0.15, 0)), "the background")
        earlier = image.get_attribute("src")
        press(tab, "Put above this point", "Moved the camera fixed.")
        wait_until(lambda: image.get_attribute("src"), lambda source: source != earlier)
        press(tab, "Add at my view", "Added the camera side.", New_camera="side")
        press(tab, "Save", "Saved scene-setup.toml.")
        assert (folder / "scene.json").read_bytes() == stored

        with start("edit", folder, tmp_path / "scene-setup.toml") as editing:
            errors = editing.communicate()[1]
        assert editing.returncode == 0, errors
        tab.get_by_text("Another program changed the scene").wait_for()
    edited = simbridge.load_scene(folder)
    assert set(edited.objects.names) == {"jar", "__lid__", "cheese"}
    assert edited.objects["cheese"].pose[:3, 3] == pytest.approx(test_extract.MISSED_AT, abs=0.01)
    assert np.array(edited.manifest.robot.scene_from_base)[:3, 3] == pytest.approx((-0.42, 0.3, 0), abs=0.01)
    assert edited.cameras["fixed"].mount_from_camera[:3, 3] == pytest.approx((0.2, -0.15, 0.5), abs=0.01)
    view = look_at(*choose_initial_view(manifest))
    assert np.allclose(edited.cameras["side"].mount_from_camera, view, atol=0.01)
