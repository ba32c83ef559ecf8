import json
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from simbridge import InputError, make_env
from simbridge.diagnosis.logs import read_log
from simbridge.diagnosis.run import diagnose
from simbridge.diagnosis.sensitivity import Prober
from simbridge.evaluation.arena import Arena
from simbridge.evaluation.episodes import Place, Trial, episode_seed
from tests.simbridge.cli import commands
from tests.simbridge.reports.pages import read_page


@pytest.fixture(scope="module")
def lifting(scenes, tmp_path_factory):
    """The expert, with a journal, so that all tests share its episodes."""
    folder = tmp_path_factory.mktemp("diagnosis")
    scene = scenes.write_scene(folder / "scene", {"can": scenes.tabletop()["can"]})
    openers = {Place("scene", "lift"): partial(make_env, scene, "lift")}
    with closing(Arena(openers, {"expert": "expert"}, 1, 60, False, folder / "kept.jsonl")) as arena:
        yield arena


def real_rows(arena, conditions, count=8):
    trials = [
        Trial("scene", "lift", "expert", n, episode_seed(7, n), tuple(conditions.items()), gauged=True)
        for n in range(count)
    ]
    return [{"success": int(e.success), "failure": e.failure, **e.gauges} for e in arena.play(trials)]


def diagnosed(arena, rows):
    prober = Prober(arena, 3, 0)
    return diagnose(prober, "lifting", read_log(rows, "expert", "lift", prober.ranges))


@pytest.mark.parametrize(
    ("planted", "source", "check"),
    [
        ({"contact.can.mass_kg": 9.0}, "contact", "object"),
        ({"motors.lag_s": 0.35}, "motors", "calibrate actuators"),
        ({}, "none", None),
    ],
)
def test_a_planted_fault_is_named_from_the_log(lifting, planted, source, check):
    verdict = diagnosed(lifting, real_rows(lifting, planted)).verdict
    assert verdict.source == source and "trials succeed" in verdict.evidence[0]
    assert verdict.check is None if check is None else check in verdict.check.what


def test_a_policy_without_cameras_is_not_tried_on_their_faults(lifting):
    found = Prober(lifting, 3, 0).sensitivity()
    assert {response.source for response in found.sources + found.faults} == {
        "motors",
        "contact",
        "environment",
    }
    losses = [response.loss for response in found.faults]
    assert found.baseline.rate == 1 and losses == sorted(losses, reverse=True) and losses[0] > 0.4


def test_a_logged_condition_that_goes_with_failure_points_at_its_source(lifting):
    for column, source in (("Battery volts", "motors"), ("surface", "contact")):
        rows = [{"success": int(n >= 12), "room": n % 2, column: n} for n in range(24)]
        verdict = diagnosed(lifting, rows).verdict
        assert verdict.source == source
        assert "is above 11, 12 of 12 trials succeed, and elsewhere 0 of 12" in verdict.evidence[-1]
        assert "failure, tracking_error_rad" in verdict.doubts[-1]


def test_a_logged_setting_is_played_as_it_was(lifting):
    rows = [{"success": 0, "failure": "Never reached", "speed_share": 0.005}] * 8
    assert diagnosed(lifting, rows).verdict.fault == "the logged motors conditions"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"success": 1}] * 2, "has 2 trials"),
        ([{"success": "7/10"}] * 5, "row 1: success is '7/10'"),
        ([{"success": 1, "delay_s": -1}] * 5, "row 1: motors.delay_s is -1"),
        ([{"success": 1, "policy": name} for name in "ababab"], "NAME=P"),
    ],
)
def test_a_log_that_cannot_be_judged_is_refused(lifting, rows, message):
    with pytest.raises(InputError, match=message):
        read_log(rows, "expert", "lift", Prober(lifting, 3, 0).ranges)


def test_the_command_writes_a_page_with_its_plots(bare_scene, tmp_path):
    (tmp_path / "real.csv").write_text("Success;Failure\n" + "no;never reached\n" * 6)
    options = ["--task=reach", "--policy=<b>=expert", "--episodes=2", "--real=real.csv", "--out=out"]
    done = commands.run("diagnose", bare_scene.folder, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report, page = (
        json.loads((tmp_path / "out/diagnosis.json").read_text()),
        read_page(tmp_path / "out/report.html"),
    )
    assert f"The likely source is: {report['verdict']['source']}" in page.section("verdict").text
    assert page.all("h1")[0].text.startswith("<b> on reach") and page.addresses() == set()
    assert [np.std(image.pixels) > 0 for image in page.all("img")] == [True, True]
