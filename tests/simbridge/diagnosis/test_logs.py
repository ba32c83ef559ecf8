import numpy as np
import pytest

from simbridge import InputError
from simbridge.diagnosis.logs import guess_source, parse_failure, read_real_log
from simbridge.randomization.ranges import Ranges
from simbridge.rollout.env_spec import EnvSpec


@pytest.fixture(scope="module")
def read(table_scene):
    ranges = Ranges.from_manifest(table_scene.manifest)
    return lambda rows: read_real_log(rows, "mine", "lift", ranges, "kitchen")


def rows(count, success=0, **cells):
    return [{"success": success, **cells}] * count


@pytest.mark.parametrize(
    ("table", "trials", "note"),
    [
        (rows(9, 1, domain="Sim") + rows(5, domain="real"), 5, "being simulated: the table, row 1"),
        (rows(5, scene="Kitchen") + rows(9, 1, scene="hall"), 5, "another scene than 'kitchen'"),
        (rows(5, scene="lab") + rows(2, scene="hall"), 7, "taken to mean 'kitchen'"),
        (rows(5, policy="mine") + rows(2, 1, policy="") + rows(1, 1, policy="x"), 5, "naming no policy"),
        (rows(5, policy="mine") + rows(2, policy=""), 7, "same as the rest: the table, row 6"),
        (rows(5, policy="other"), 5, "policy is 'other', which is taken to mean 'mine'"),
        (rows(5, task="Pick up the cup"), 5, "taken to mean 'lift'"),
        (rows(5, duration_s="n/a", delay_s="-") + rows(1, "-") + rows(1, "N/A"), 5, "having no result"),
        (rows(5, failure="it slipped"), 5, "'it slipped' as dropped"),
        (rows(5, failure="grabbed the white cup"), 5, "no known kind: 'grabbed the white cup'"),
        (rows(5, attempt=1, lighting="dim"), 5, "attempt (no source); lighting (camera)"),
    ],
)
def test_what_is_left_out_or_guessed_is_said(read, caplog, table, trials, note):
    log = read(table)
    assert len(log.successes) == trials and not log.successes.any()
    assert any(note in each for each in log.notes) and note in caplog.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (rows(2), "has 2 real trials"),
        (rows(9, domain="sim"), "has 0 real trials"),
        (rows(5, "7/10"), "row 1: success is '7/10'"),
        (rows(5, delay_s=-1), "row 1: motors.delay_s is -1"),
        (rows(5, brightness=800), "from 0 to 255"),
        (rows(3, policy="a") + rows(3, policy="b"), "NAME=P"),
        (rows(5, task="push"), "task is never 'lift'"),
    ],
)
def test_a_log_that_cannot_be_judged_is_refused(read, table, message):
    with pytest.raises(InputError, match=message):
        read(table)


def test_a_policys_error_and_a_failure_without_an_outcome_are_failed_trials(read):
    table = rows(3, 1, policy_error="-") + rows(2, "", policy_error="hung") + rows(2, "", failure="dropped")
    assert read(table).successes.tolist() == [True] * 3 + [False] * 4


def test_trials_on_another_target_are_not_compared_with_this_one(table_scene, open_env):
    setting = EnvSpec.from_env(open_env(table_scene, "reach", "box"))

    def read_for_box(table):
        return read_real_log(table, "mine", "reach", setting.ranges, None, setting)

    assert read_for_box(rows(5, target="Box") + rows(6, 1, target="can")).successes.tolist() == [False] * 5
    with pytest.raises(InputError, match=r"target is can, and the simulated one is box.*--target"):
        read_for_box(rows(5, target="can"))


def test_colours_from_0_to_1_become_levels(read):
    shares, levels = read(rows(5, brightness=0.4, warmth=-0.02)), read(rows(5, brightness=102, warmth=0.5))
    assert np.allclose([*shares.measures.values()], [[102], [-5.1]]) and "fractions of 255" in shares.notes[0]
    assert np.allclose([*levels.measures.values()], [[102], [0.5]]) and not levels.notes


def test_only_whole_words_name_a_source():
    for source, columns in {
        None: "attempt template flag database_id again sunday upload flight",
        "camera": "lighting color_temperature camera_latency white_balance lamp2",
        "environment": "camera_moved moved_camera camera_pos_x wrist_camera_bumped tablecloth distractors",
        "motors": "motor_temp battery_volts joint3_temperature",
        "contact": "surface payload_g",
    }.items():
        assert {column: guess_source(column) for column in columns.split()} == dict.fromkeys(
            columns.split(), source
        )


def test_only_whole_words_that_are_not_denied_name_a_failure():
    for kind, texts in {
        "": [
            "grabbed the white cup",
            "gripper sometimes opens",
            "missed the bin",
            "hit it and it fell",
            "no collision",
        ],
        "never_reached": ["Never reached", "didn't reach the cup", "out of reach", "reach"],
        "missed_grasp": [
            "reached it but fingers never closed",
            "missed",
            "grasp failed",
            "failed to pick it up",
        ],
        "dropped": ["grasped then dropped", "slipped from grasp", "no collision, but it fell"],
        "collided": ["hit the table", "Collision"],
        "timed_out": ["timeout", "ran out of time", "too slow"],
    }.items():
        assert {text: parse_failure(text) for text in texts} == dict.fromkeys(texts, kind)
