import numpy as np
import pytest
from scipy import stats

from benchmarks import correlation_intervals
from simbridge import correlate
from simbridge.core.proportions import clopper_pearson_interval
from simbridge.correlation.agreement import DesignEffect, _compute_interval, _estimate_design_effect
from simbridge.correlation.rates import Rate


def counted(domain, rates, trials, task="lift"):
    return [
        {
            "domain": domain,
            "policy": f"p{n}",
            "task": task,
            "successes": round(rate * trials),
            "trials": trials,
        }
        for n, rate in enumerate(rates)
    ]


def width(group, metric="pearson"):
    return np.ptp(group.intervals[metric])


def test_the_interval_on_a_rate_is_clopper_and_pearsons():
    for successes in range(11):
        assert clopper_pearson_interval(successes, 10) == pytest.approx(
            stats.binomtest(successes, 10).proportion_ci()
        )


def test_more_policies_and_more_trials_each_narrow_the_interval():
    sim, real = [0.1, 0.3, 0.5, 0.7, 0.9], [0.1, 0.3, 0.5, 0.8, 0.9]
    few, longer, wider = (
        correlate(counted("sim", sim * times, trials), counted("real", real * times, trials)).pooled
        for times, trials in ((1, 10), (1, 1000), (6, 10))
    )
    assert width(few) > 1.2 * width(longer) and width(few) > 3 * width(wider)
    assert width(longer) > 0.1  # Five policies leave doubt, however long they are tried.


@pytest.mark.slow
def test_the_noise_ceiling_is_what_a_perfect_simulator_scores():
    rng, true = np.random.default_rng(0), np.linspace(0.3, 0.7, 10)
    studies_run = rng.binomial(30, true, (2, 2000, 10)) / 30
    typical = np.median([np.corrcoef(*pair)[0, 1] for pair in studies_run.swapaxes(0, 1)])
    ceilings = [
        correlate(counted("sim", sim, 30), counted("real", real, 30)).pooled.ceiling["pearson"].median
        for sim, real in studies_run.swapaxes(0, 1)[:10]
    ]
    assert typical < 0.8 and np.mean(ceilings) == pytest.approx(typical, abs=0.1)


@pytest.mark.slow
def test_intervals_hold_the_truth_in_simulated_studies():
    hits = [
        hit
        for number in range(25)
        for _, hit in correlation_intervals.run_study(np.random.default_rng([0, number]))
    ]
    assert 0.93 <= np.mean(hits) <= 0.99


@pytest.mark.parametrize("measured", [0.0, 0.21, 0.3, 0.39, 0.9])
def test_an_interval_holds_the_measured_value_and_no_more_draws_for_that(measured):
    draws = np.linspace(0.2, 0.4, 1000)
    low, high = _compute_interval(draws, measured, "mmrv", DesignEffect())
    assert low <= measured <= high
    assert np.mean((low <= draws) & (draws <= high)) == pytest.approx(0.95, abs=0.003)


@pytest.mark.parametrize("shared", [0.0, 0.5, 1.0])
def test_the_sizes_of_errors_repeat_across_tasks_less_than_the_errors_do(shared):
    common, *own = np.random.default_rng(0).normal(0, 0.05, (4, 2000))
    errors = np.sqrt(shared) * common + np.sqrt(1 - shared) * np.array(own)
    effect = _estimate_design_effect(
        [{n: (Rate(0.5 + e, None), Rate(0.5, None)) for n, e in enumerate(task)} for task in errors]
    )
    assert effect == pytest.approx([np.corrcoef(each)[0, 1:].sum() for each in (errors, errors**2)], abs=0.1)


def test_rates_without_counts_have_intervals_and_say_what_is_missing():
    rows = counted("sim", [0.1, 0.4, 0.6, 0.9], 10) + counted("real", [0.2, 0.3, 0.7, 0.8], 10)
    bare = [{**row, "success_rate": row["successes"] / 10, "successes": None, "trials": None} for row in rows]
    report = correlate(bare).to_dict()
    lift = report["tasks"]["lift"]
    assert lift["intervals"]["pearson"][0] < lift["pearson"] and lift["noise_ceiling"] is None
    assert report["next_trials"] == {"lift": None} and report["pairs"][0]["real_interval"] is None
    assert "no trial count" in lift["reasons"]["noise_ceiling"] and len(report["limits"]) == 2


def test_a_prediction_corrects_the_simulators_bias():
    sim = np.linspace(0.4, 0.9, 8)
    found = correlate(counted("sim", [*sim, 0.6, 0.99], 200), counted("real", sim - 0.3, 100))
    inside, beyond = found.predictions
    assert inside.interval[0] < 0.3 < inside.interval[1] < 0.5 and inside.real == pytest.approx(0.3, abs=0.04)
    assert (inside.extrapolated, beyond.extrapolated) == (False, True)
    left_out = found.leave_one_out["lift"]
    assert left_out.error < 0.05 and left_out.error_of_sim_rate == pytest.approx(0.3, abs=0.01)
    (too_few,) = correlate(counted("sim", sim[:3], 20), counted("real", sim[:2], 20)).predictions
    assert too_few.real is None and "fewer than three" in too_few.reason


def test_the_policy_that_is_left_out_has_no_part_in_its_own_prediction():
    sim = np.linspace(0.2, 0.8, 6)
    predicted = [
        correlate(counted("sim", sim, 100), counted("real", [first, *sim[1:]], 100)).leave_one_out["lift"]
        for first in (0.2, 0.9)
    ]
    assert predicted[0].predicted["p0"] == predicted[1].predicted["p0"]


@pytest.mark.slow
def test_paired_trials_narrow_the_interval_only_if_the_simulator_knows_something():
    rng = np.random.default_rng(0)
    sim = rng.random(400) < 0.5

    def powered(real):
        sides = (("sim", sim), ("real", real))
        rows = [
            {"domain": side, "policy": "a", "task": "lift", "episode": number, "success": won}
            for side, outcomes in sides
            for number, won in enumerate(outcomes)
        ]
        (found,) = correlate(rows).prediction_powered
        return np.ptp(found.interval) / np.ptp(found.real_only)

    assert powered(sim[:40]) < 0.7
    assert 0.9 < powered(rng.random(40) < 0.5) <= 1
    exact, narrowed, widths = np.array(
        [correlation_intervals.run_paired_study(rng, 20) for _ in range(200)]
    ).T
    assert min(exact.mean(), narrowed.mean()) >= 0.93 and widths.max() <= 1


@pytest.mark.parametrize(
    ("columns", "paired_by", "limit"),
    [
        ({"seed": 1000, "trial": 1}, ["seed"], None),
        ({"episode": 0}, ["episode"], "by their episode numbers alone"),
        ({"trial": 1}, [], "the real results have no row for each trial with its seed or episode"),
        ({"episode": 0, "seed": 7}, [], "fewer than five real trials match"),
    ],
)
def test_trials_are_paired_only_by_what_names_a_start(columns, paired_by, limit):
    def log(count, firsts):
        starts = [{column: first + n for column, first in firsts.items()} for n in range(count)]
        return [{"policy": "a", "task": "lift", "success": n % 2, **start} for n, start in enumerate(starts)]

    found = correlate(sim=log(20, {"seed": 1000, "episode": 0}), real=log(10, columns))
    assert [each.paired_by for each in found.prediction_powered] == paired_by
    said = [sentence for sentence in found.limits if "prediction-powered" in sentence]
    assert limit in said[0] if limit else not said


def test_no_policy_is_called_the_best_until_three_have_both_results():
    found = correlate(counted("sim", [0.2, 0.5, 0.9], 50), counted("real", [0.1, 0.4], 10))
    assert found.next_trials == {"lift": None} and "needs three policies" in found.limits[-1]


def test_the_next_trials_go_to_the_contenders_until_one_has_won():
    sim = [0.1, 0.2, 0.5, 0.8, 0.8]
    plan = correlate(counted("sim", sim, 50), counted("real", sim[:4], 10)).next_trials["lift"]
    assert not plan.settled and sum(plan.trials.values()) == 20
    assert plan.trials["p3"] + plan.trials["p4"] >= 18
    done = correlate(counted("sim", sim[:4], 50), counted("real", sim[:4], 100)).next_trials["lift"]
    assert (done.settled, done.trials, next(iter(done.chance_best))) == (True, {}, "p3")
