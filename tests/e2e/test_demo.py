import csv
from dataclasses import replace

import numpy as np
import pytest

from reconstruct.scene.reader import read_manifest
from reconstruct.splats.presets import QUALITY_PRESETS
from simbridge.demo.run import DEMO_POLICIES, DemoConfig, run_demo
from tests.simbridge.reports.pages import read_page

SMALL = DemoConfig(frames=24, image_size=(240, 180), quality="brief", episodes=2, videos=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small demo, moved after it was written, as the command's is."""
    staged = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        brief = replace(QUALITY_PRESETS["draft"], steps=60, max_splats=15_000, longest_side=240)
        patch.setitem(QUALITY_PRESETS, "brief", brief)
        run_demo(staged, SMALL)
    return staged.rename(staged.with_name("moved-demo"))


@pytest.fixture(scope="module")
def page(folder):
    return read_page(folder / "index.html")


def sides(text):
    return [float(side) for side in text.split()[::2]]


def test_the_page_says_that_its_scan_is_generated_and_its_results_simulated(page):
    notice = page.section("generated").text
    assert "scan is generated" in notice and "none has been compared with a real robot" in notice


def test_the_ranking_shows_the_scenes_grade(page):
    assert "Scene grade: " in page.section("ranking").text


def test_the_page_links_to_the_report_the_tables_and_a_video_of_each_policy(folder, page):
    addresses = page.addresses()
    assert {"scene/report.html", "evaluation/results.csv", "evaluation/episodes.csv"} < addresses
    assert len([address for address in addresses if address.endswith(".webm")]) == len(DEMO_POLICIES) >= 4
    assert all((folder / address).is_file() for address in addresses)


def test_renders_show_the_views_of_the_frames_above_them(page):
    frames, renders = page.section("scan").all("img")[:3], page.section("scene").all("img")
    errors = [[np.abs(render.pixels - frame.pixels).mean() for frame in frames] for render in renders]
    assert np.argmin(errors, axis=1).tolist() == [0, 1, 2] and np.diag(errors).max() < 15


def test_found_sizes_stand_beside_the_known_ones(page):
    rows = page.section("scene").rows()
    assert [row[0].split()[0] for row in rows] == ["box", "can", "cup", "bowl"]
    for _, known, found, _ in rows:
        assert sides(found) == pytest.approx(sides(known), abs=1.0)


def test_the_objects_are_named_so_that_the_instruction_means_something(folder):
    assert {entry.name for entry in read_manifest(folder / "scene").objects} == {"box", "can", "cup", "bowl"}


def test_the_table_of_objects_is_not_cut_off_beside_its_picture(folder, tab):
    tab.goto((folder / "index.html").as_uri())
    for width in (970, 1000, 1200):
        tab.set_viewport_size({"width": width, "height": 700})
        table, section = (tab.locator(name).bounding_box() for name in ("#scene table", "#scene"))
        assert table["x"] + table["width"] <= section["x"] + section["width"] + 1


def test_the_ranking_is_that_of_the_evaluation_with_the_expert_above_chance(folder, page):
    with (folder / "evaluation" / "results.csv").open() as file:
        results = list(csv.DictReader(file))
    shown = [(rank, name.split()[0], count) for name, rank, count, *_ in page.section("ranking").rows()]
    assert shown == [("1-4", row["policy"], f"{row['successes']} of 2") for row in results]
    successes = {row["policy"]: row["successes"] for row in results}
    assert (successes["expert"], successes["random"]) == ("2", "0")
    assert "lift the cup" in page.section("ranking").text
