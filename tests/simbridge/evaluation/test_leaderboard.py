import numpy as np
import pytest
from scipy import stats

from simbridge import correlate
from simbridge.evaluation.comparisons import compare_policies
from simbridge.evaluation.results import Results
from simbridge.policies.guard import InfrastructureError, PolicyError
from simbridge.robots.control_modes import ControlMode
from simbridge.rollout.env_spec import EnvSpec
from simbridge.rollout.episode import Episode, SceneTask, Trial, make_aborted_episode


def results_of(outcomes, progress=None):
    """From a string for each policy: 1 is a success, 0 a failure, x its error and - an outside fault."""
    episodes = []
    for policy, marks in outcomes.items():
        for number, mark in enumerate(marks):
            trial, reached = Trial("room", "lift", policy, number, number), (progress or {}).get(policy, 0.5)
            completed = Episode(trial, mark == "1", reached, np.zeros((1, 7)), ControlMode(), {})
            error = {"x": PolicyError("raised", "Oh"), "-": InfrastructureError("unreachable", "Oh")}.get(
                mark
            )
            episodes.append(make_aborted_episode(trial, error) if error else completed)
    return Results(
        {SceneTask("room", "lift"): EnvSpec(None, "lift", 1, "mug", None, None, None, 30.0)}, episodes
    )


def test_intervals_are_exact():
    for row in results_of({"all": "1" * 50, "most": "11110" * 10, "none": "0" * 50}).rows():
        expected = stats.binomtest(row["successes"], 50).proportion_ci()
        assert (row["ci_low"], row["ci_high"]) == pytest.approx(expected, abs=1e-4)


def test_ties_are_shown_as_ties_whatever_the_progress():
    outcomes = {"idle": "0" * 40, "slow": "1" * 30 + "0" * 10, "near": "0" * 11 + "1" * 29}
    results = results_of(outcomes, progress={"near": 0.99, "idle": 0.9, "slow": 0.1})
    standings = [
        (row["policy"], row["best_rank"], row["worst_rank"], row["tied_with"]) for row in results.rows()
    ]
    assert standings == [("slow", 1, 2, "near"), ("near", 1, 2, "slow"), ("idle", 3, 3, "")]
    title, _, first, _, _, tie = str(results).splitlines()
    assert title == "lift: mug in room"
    assert first.split() == ["1-2", "slow", "30/40", "75%", "59%", "to", "87%", "0.10"]
    assert "slow and near are tied" in tie and "episodes of each would split them" in tie


def test_tests_are_paired_and_corrected_for_their_number():
    better, worse = "1" * 26 + "0" * 24, "1" * 20 + "0" * 30  # Their intervals overlap widely.
    (alone,) = results_of({"a": better, "b": worse}).comparison_rows()
    assert (alone["p_value"], alone["tied"]) == (pytest.approx(stats.binomtest(0, 6).pvalue), 0)
    among_three = results_of({"a": better, "b": worse, "c": worse}).comparison_rows()[0]
    assert (among_three["p_corrected"], among_three["tied"]) == (pytest.approx(3 * alone["p_value"]), 1)


def test_the_episodes_that_it_asks_for_do_split_them():
    (pair,) = compare_policies(
        {"a": dict(enumerate([1] * 6 + [0] * 34)), "b": dict(enumerate([0] * 38 + [1] * 2))}
    )
    counts = np.random.default_rng(0).multinomial(pair.episodes_to_split, [0.15, 0.05, 0.8], 300)
    split = [stats.binomtest(won, won + lost).pvalue < 0.05 for won, lost, _ in counts]
    assert 0.72 < np.mean(split) < 0.9
    assert results_of({"a": "111", "b": "000"}).comparison_rows()[0]["episodes_to_split"] == 6


def test_errors_are_failures_and_only_faults_are_left_out_also_in_a_correlation():
    results = results_of({"a": "1000", "b": "1x1x", "c": "1---", "d": "xxxx", "e": "----"})
    columns = ("policy", "trials", "success_rate", "policy_errors", "left_out")
    assert [tuple(row[column] for column in columns) for row in results.rows()] == [
        ("c", 1, 1, 0, 3),
        ("b", 4, 0.5, 2, 0),
        ("a", 4, 0.25, 0, 0),
        ("d", 4, 0, 4, 0),
        ("e", 0, None, 0, 4),
    ]
    rates = {"a": 0.25, "b": 0.5, "c": 1, "d": 0}
    real = [{"policy": name, "task": "lift", "success_rate": rate} for name, rate in rates.items()]
    for sim in (results, results.rows(), results.episode_rows()):
        pairs = correlate(sim=sim, real=real).to_dict()["pairs"]
        assert {pair["policy"]: pair["sim"] for pair in pairs} == rates
