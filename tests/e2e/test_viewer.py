import re
import socket
import time
from contextlib import contextmanager
from io import BytesIO

import numpy as np
import psutil
import pytest
from PIL import Image

import simbridge
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.scene.splat_ply import write_ply
from reconstruct.scene.writer import write_manifest
from simbridge.evaluation.outputs import write_outputs
from simbridge.placement import place_robot_and_cameras
from simbridge.robots.model import PANDA
from tests.simbridge.cli.commands import start
from tests.simbridge.scenes import Thing, block

BOX = {"box": Thing(block(0.06, 0.06, 0.1))}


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
def open_viewer(tab, *arguments):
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
            tab.goto(re.search(r"http\S+", line)[0])
            tab.get_by_label("Robot", exact=True).uncheck()
            yield
        finally:
            process.kill()


def wait_for_screenshot(tab, condition):
    """Return the first screenshot of the scene, left of the panel, that meets the condition."""
    deadline = time.monotonic() + 90
    while True:
        pixels = np.array(Image.open(BytesIO(tab.screenshot())).convert("RGB")).astype(int)[:, :560]
        if condition(pixels):
            return pixels
        assert time.monotonic() < deadline, "The page never showed it."


def find_red_pixels(pixels):
    return np.argwhere((pixels[..., 0] > 170) & (pixels[..., 1:].max(axis=2) < 90))


def count_yellow_pixels(pixels):
    return np.sum((pixels[..., 1] > pixels[..., 2] + 70) & (pixels[..., 1] > 0.75 * pixels[..., 0]))


def test_the_page_shows_splats_and_shapes_and_runs_physics(scene, tab):
    scene.manifest.objects[0].scene_from_object[2][3] = 0.15
    write_manifest(scene.folder, scene.manifest)
    with open_viewer(tab, scene.folder):
        aloft = find_red_pixels(wait_for_screenshot(tab, lambda pixels: len(find_red_pixels(pixels)) > 200))[
            :, 0
        ].mean()
        tab.get_by_label("Run").check()
        wait_for_screenshot(
            tab,
            lambda pixels: (
                len(find_red_pixels(pixels)) > 200 and find_red_pixels(pixels)[:, 0].mean() > aloft + 20
            ),
        )
        tab.get_by_label("Splats").uncheck()
        without = count_yellow_pixels(
            wait_for_screenshot(tab, lambda pixels: len(find_red_pixels(pixels)) < 10)
        )  # The cameras' outlines have some.
        tab.get_by_label("Collision shapes").check()
        wait_for_screenshot(tab, lambda pixels: count_yellow_pixels(pixels) > 2 * without + 200)


def test_a_stored_episode_is_replayed(scene, tab, tmp_path):
    write_outputs(simbridge.evaluate(scene, "lift", ["expert"], 1), tmp_path, videos=0)
    with open_viewer(tab, scene.folder, "--replay", tmp_path / "replays" / "expert-000-success.json"):
        tab.get_by_label("Play").uncheck()
        assert "success" in tab.get_by_text("lift, seed").inner_text()
        tab.get_by_role("slider").press("Home")
        tab.wait_for_timeout(1000)
        standing = find_red_pixels(
            wait_for_screenshot(tab, lambda pixels: len(find_red_pixels(pixels)) > 200)
        )[:, 0].max()
        tab.get_by_role("slider").press("End")
        wait_for_screenshot(
            tab,
            lambda pixels: (
                len(find_red_pixels(pixels)) > 100 and find_red_pixels(pixels)[:, 0].max() < standing - 10
            ),
        )
