import multiprocessing
import socket
import urllib.request
from functools import partial

import numpy as np
import pytest

from simbridge import InputError, evaluate
from simbridge.rollout.episode import derive_episode_seed
from tests.simbridge.evaluation.sample_policies import FAULTS, Exclusive, Unreliable, approach

EXPECTED = {
    "raises": ("raised", "ZeroDivisionError: division by zero (sample_policies.py"),
    "exits": ("raised", "exit(3)"),
    "nan": ("bad_action", "NaN"),
    "shape": ("bad_action", "has shape (6,)"),
    "none": ("bad_action", "not None"),
    "hangs": ("hung", "within 2 s"),
}
FATAL = {"hangs in C": ("hung", "within 2 s"), "crashes": ("crashed", "exited with status 3")}


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "expected"), [(1, EXPECTED), (2, EXPECTED | FATAL)])
def test_a_policy_loses_only_the_episode_in_which_it_goes_wrong(bare_scene, workers, expected):
    policies = {how: Unreliable(how, derive_episode_seed(0, 0)) for how in expected} | {"expert": "expert"}
    results = evaluate(bare_scene, "reach", policies, 2, workers=workers, timeout=2, horizon=4)
    rows = {(row["policy"], row["episode"]): row for row in results.episode_rows()}
    for how, (kind, reason) in expected.items():
        broken, sound = rows[how, 0], rows[how, 1]
        assert (broken["policy_error"], broken["failure"]) == (kind, "") and reason in broken["reason"]
        assert (sound["policy_error"], sound["failure"]) == ("", "never_reached")
    assert [rows["expert", number]["success"] for number in (0, 1)] == [1, 1]
    assert {row["trials"] for row in results.rows()} == {2}
    assert not multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["nan", "raises", "hangs", "resets"])
def test_a_policy_that_breaks_on_most_starts_scores_only_those_that_it_wins(bare_scene, how):
    class Brittle:
        observations = ("state",)

        def reset(self, seed, instruction):
            self.works = seed == derive_episode_seed(0, 6)

        def __call__(self, observation):
            return approach(observation) if self.works else FAULTS[how]()

    results = evaluate(bare_scene, "reach", Brittle, 7, timeout=0.5)
    (row,) = results.rows()
    assert (row["successes"], row["trials"], row["policy_errors"], row["left_out"]) == (1, 7, 6, 0)
    assert [row["success"] for row in results.episode_rows()] == [0] * 6 + [1]


@pytest.mark.slow
def test_a_journal_keeps_what_is_unchanged_and_nothing_else(bare_scene, tmp_path):
    calls, journal = [], tmp_path / "kept.jsonl"

    usual = {"horizon": 1, "assume_unchanged": True}

    def policy(observation):
        calls.append(1)
        return np.zeros((200, 7 if len(calls) != 2 else 1))

    def count_calls_and_errors(episodes, **options):
        before = len(calls)
        results = evaluate(bare_scene, "reach", policy, episodes, journal=journal, **(usual | options))
        return len(calls) - before, len(results.errors())

    assert count_calls_and_errors(3) == (3, 1)
    journal.write_bytes(journal.read_bytes()[:-40])  # As a kill would leave it.
    assert count_calls_and_errors(4) == (2, 1)  # Its error stands, or running again would raise its score.
    assert count_calls_and_errors(4) == (0, 1)
    assert count_calls_and_errors(1, horizon=2) == (1, 0)
    assert (
        count_calls_and_errors(1, randomize={"others": "exact", "motors.delay_s": 0.1})
        == count_calls_and_errors(1, seed=1)
        == (1, 0)
    )
    journal.write_text("My notes")
    with pytest.raises(InputError, match="not a file of episodes"):
        count_calls_and_errors(1)
    assert journal.read_text() == "My notes"


@pytest.mark.slow
def test_a_journal_tells_apart_policies_that_differ_in_their_values(bare_scene, tmp_path):
    def act(observation, gain):
        return np.tile(gain, (200, 7))

    for gain in (0.0, 0.1, np.array(0.2), np.array(0.3)):
        options = {"horizon": 1, "journal": tmp_path / "kept", "assume_unchanged": True}
        results = evaluate(bare_scene, "reach", {"p": partial(act, gain=gain)}, 1, **options)
        assert results.episodes[0].actions[0, 0] == gain


@pytest.mark.slow
def test_a_policy_that_can_be_made_only_once_runs_and_one_that_cannot_is_refused(
    bare_scene, monkeypatch, tmp_path
):
    monkeypatch.setenv("PORT_FILE", str(tmp_path / "port"))
    assert not evaluate(bare_scene, "reach", Exclusive, 1, isolate=True, horizon=1).errors()
    monkeypatch.delenv("PORT_FILE")
    with pytest.raises(InputError, match=r"'Exclusive' cannot be made\. KeyError"):
        evaluate(bare_scene, "reach", Exclusive, 1)


def test_an_http_client_whose_server_is_down_is_not_scored(bare_scene):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        (row,) = evaluate(bare_scene, "reach", {"client": lambda _: opener.open(address)}, 1).episode_rows()
    assert (row["left_out"], row["policy_error"]) == ("unreachable", "")
