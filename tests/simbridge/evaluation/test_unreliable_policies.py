import multiprocessing
import time
from functools import partial

import numpy as np
import pytest

from simbridge import InputError, evaluate
from simbridge.evaluation.episodes import episode_seed
from tests.simbridge.evaluation.watchers import Exclusive, Unreliable

EXPECTED = {
    "raises": ("raised", "ZeroDivisionError: division by zero (watchers.py"),
    "exits": ("raised", "exit(3)"),
    "nan": ("bad_action", "NaN"),
    "shape": ("bad_action", "has shape (6,)"),
    "none": ("bad_action", "not None"),
    "hangs": ("hung", "within 2 s"),
}
FATAL = {"hangs in C": ("hung", "within 2 s"), "crashes": ("crashed", "exited with status 3")}


@pytest.mark.parametrize(("workers", "expected"), [(1, EXPECTED), (2, EXPECTED | FATAL)])
def test_a_policy_loses_only_the_episode_in_which_it_goes_wrong(bare_scene, workers, expected):
    policies = {how: Unreliable(how, episode_seed(0, 0)) for how in expected} | {"expert": "expert"}
    results = evaluate(bare_scene, "reach", policies, 2, workers=workers, timeout=2)
    rows = {(row["policy"], row["episode"]): row for row in results.episode_rows()}
    for how, (kind, reason) in expected.items():
        broken, sound = rows[how, 0], rows[how, 1]
        assert (broken["policy_error"], broken["failure"]) == (kind, "") and reason in broken["reason"]
        assert (sound["policy_error"], sound["failure"]) == ("", "never_reached")
    assert [rows["expert", number]["success"] for number in (0, 1)] == [1, 1]
    assert not multiprocessing.active_children()


def test_a_policy_that_always_hangs_is_given_up(bare_scene):
    results = evaluate(bare_scene, "reach", {"stuck": lambda observation: time.sleep(100)}, 8, timeout=0.1)
    assert [row["policy_error"] for row in results.episode_rows()] == ["hung"] * 5 + ["skipped"] * 3


def test_a_journal_keeps_what_is_unchanged_and_nothing_else(bare_scene, tmp_path):
    calls, journal = [], tmp_path / "kept.jsonl"

    def policy(observation):
        calls.append(1)
        return np.zeros((200, 7 if len(calls) != 2 else 1))

    def played(episodes, **options):
        before = len(calls)
        results = evaluate(bare_scene, "reach", policy, episodes, journal=journal, **options)
        return len(calls) - before, len(results.errors())

    assert played(3) == (3, 1)
    journal.write_bytes(journal.read_bytes()[:-40])  # As a kill would leave it.
    assert played(4) == (3, 0)
    assert played(4) == (0, 0)
    assert played(1, randomize={"others": "exact", "motors.delay_s": 0.1}) == played(1, seed=1) == (1, 0)
    journal.write_text("My notes")
    with pytest.raises(InputError, match="not a file of episodes"):
        played(1)
    assert journal.read_text() == "My notes"


def test_a_journal_tells_apart_policies_that_differ_in_their_values(bare_scene, tmp_path):
    def act(observation, gain):
        return np.tile(gain, (200, 7))

    for gain in (0.0, 0.1, np.array(0.2), np.array(0.3)):
        results = evaluate(bare_scene, "reach", {"p": partial(act, gain=gain)}, 1, journal=tmp_path / "kept")
        assert results.episodes[0].actions[0, 0] == gain


def test_a_policy_that_can_be_made_only_once_plays_and_one_that_cannot_is_refused(
    bare_scene, monkeypatch, tmp_path
):
    monkeypatch.setenv("PORT_FILE", str(tmp_path / "port"))
    assert not evaluate(bare_scene, "reach", Exclusive, 1, isolate=True).errors()
    monkeypatch.delenv("PORT_FILE")
    with pytest.raises(InputError, match=r"'Exclusive' cannot be made\. KeyError"):
        evaluate(bare_scene, "reach", Exclusive, 1)
