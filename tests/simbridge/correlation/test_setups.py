"""Real trials are compared only with episodes of the same setup, and a report only shows its own tables."""

import pytest

from simbridge import InputError, correlate
from simbridge.correlation.matching import load_rates
from simbridge.correlation.report import correlate_into

SETUP = {"scene": "desk", "target": "mug", "destination": "bowl", "task_version": 2, "seconds": 40}
SETUP |= {
    "instruction": "put mug into bowl",
    "joints_rad": "[0.000, 1.000]",
    "target_xyz_m": "[0.400, 0.100]",
}
NEW_COLUMNS = ("target", "destination", "task_version")


def make_trials(count, without=(), **changes):
    """Rows with the columns that `eval` writes in its sheet and its episodes."""
    setup = {column: value for column, value in (SETUP | changes).items() if column not in without}
    return [
        {"policy": "a", "task": "pick_place", "episode": n, "seed": 100 + n, "success": n % 2, **setup}
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("column", "value"), [("target", "can"), ("destination", "box"), ("task_version", 1), ("scene", "sink")]
)
def test_a_sheet_for_another_setup_is_refused(column, value):
    with pytest.raises(InputError, match=f"the {column} is '{SETUP[column]}' in simulation and '{value}' in"):
        correlate(sim=make_trials(20), real=make_trials(6, **{column: value}))


@pytest.mark.parametrize("sim_lacks", [(), ("destination", "instruction", "joints_rad", "target_xyz_m")])
def test_a_sheet_without_a_target_column_is_checked_by_its_instruction(sim_lacks):
    sim = make_trials(20, sim_lacks)
    assert correlate(sim=sim, real=make_trials(6, NEW_COLUMNS)).prediction_powered[0].paired_trials == 6
    with pytest.raises(InputError, match="the target is 'mug' in simulation and 'can'"):
        correlate(sim=sim, real=make_trials(6, NEW_COLUMNS, instruction="put can into bowl"))


def test_of_several_targets_only_the_shared_one_is_compared():
    on_can = [row | {"success": 0} for row in make_trials(20, target="can", instruction="put can into bowl")]
    result = correlate(sim=make_trials(20) + on_can, real=make_trials(6))
    assert (result.pairs[0].sim, result.pairs[0].sim_trials) == (0.5, 20)
    assert result.prediction_powered[0].paired_trials == 6 and "with the target 'can'" in result.warnings[0]
    summed = [{"policy": "a", "task": "pick_place", "success": "10/40", "target": "can; mug"}]
    with pytest.raises(InputError, match=r"give episodes\.csv"):
        correlate(sim=summed, real=make_trials(6))


@pytest.mark.parametrize("change", [{"target_xyz_m": "[0.450, 0.100]"}, {"seconds": 14}])
def test_trials_from_another_start_count_but_are_not_paired(change):
    result = correlate(sim=make_trials(20), real=make_trials(6, **change))
    assert result.pairs[0].real_trials == 6 and result.prediction_powered == []
    assert "another initial state or time limit" in " ".join(result.limits)


@pytest.mark.parametrize(
    "rows",
    [
        [{"successes": 1, "trials": 1, "policy_errors": 3}],
        [{"successes": 1, "trials": 4, "policy_errors": 3, "left_out": 1}],
        [
            {"success": 1},
            *[{"success": 0, "policy_error": "nan_action"}] * 3,
            {"success": 0, "policy_error": "disconnected"},
        ],
        [
            {"success": 1},
            *[{"success": 0, "policy_error": "timeout"}] * 3,
            {"success": None, "left_out": "lost"},
        ],
    ],
)
def test_a_policys_errors_are_failures_in_stored_results_of_any_age(rows):
    names = {"policy": "a", "task": "lift"}
    sim = [names | {"task_version": 1} | row for row in rows]
    rates, _ = load_rates([(sim, "sim"), ([names | {"success": 1}], "real")], [])
    assert (rates["sim", "lift", "a"].value, rates["sim", "lift", "a"].trials) == (0.25, 4)


def test_a_refusal_moves_the_earlier_report_aside_and_keeps_the_users_files(tmp_path):
    out, good = tmp_path / "study", [(make_trials(4), "sim"), (make_trials(4), "real")]
    correlate_into(good, out)
    figures = (out / "correlation.json").read_text()
    (out / "notes.txt").write_text("mine")
    (out / "report.md").write_text("my remarks")
    for _ in range(2):
        with pytest.raises(InputError, match="No policy has both"):
            correlate_into(good[:1], out)
        assert {path.name for path in out.glob("[!.]*")} == {"NO_REPORT.txt", "notes.txt", "outdated"}
        assert "No policy has both" in (out / "NO_REPORT.txt").read_text()
        assert (out / "outdated" / "correlation.json").read_text() == figures
    correlate_into(good, out)
    assert (out / "correlation.json").read_text() == figures and not (out / "NO_REPORT.txt").exists()
    assert [path.read_text() for path in (out / "outdated").iterdir()] == ["my remarks"]
    assert (out / "notes.txt").read_text() == "mine"
