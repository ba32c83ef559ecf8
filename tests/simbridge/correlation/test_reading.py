"""What becomes of doubtful rows, before any statistics."""

from types import SimpleNamespace

import openpyxl
import pytest

from reconstruct.core.errors import NewerFormatError
from simbridge import InputError
from simbridge.correlation.matching import load_rates
from simbridge.tables.result_columns import RESULTS_LAYOUT
from simbridge.tables.rows import read_rows


def read(sim, real):
    warnings = []
    rates, _ = load_rates([(sim, "sim"), (real, "real")], warnings)
    return {(key.domain, key.policy): (rate.value, rate.trials) for key, rate in rates.items()}, warnings


def read_real(table, policies="a"):
    rates, warnings = read(
        [{"policy": name, "task": "lift", "success_rate": 0.5} for name in policies], table
    )
    return [rates["real", name] for name in policies], " ".join(warnings)


@pytest.fixture
def text(tmp_path):
    def saved(columns, *lines):
        (tmp_path / "real.csv").write_text(
            "\n".join([f"policy,task,{columns}", *(f"a,lift,{n}" for n in lines)])
        )
        return tmp_path / "real.csv"

    return saved


@pytest.fixture
def workbook(tmp_path):
    def saved(number_format="General", merged=(), **sheets):
        book = openpyxl.Workbook()  # Its first sheet stays empty.
        for name, lines in sheets.items():
            sheet = book.create_sheet(name)
            for line in lines:
                sheet.append(line)
            for cell in sheet["C"]:
                cell.number_format = number_format
            for cells in merged:
                sheet.merge_cells(cells)
        book.save(tmp_path / "real.xlsx")
        return tmp_path / "real.xlsx"

    return saved


def trials(policy, **outcomes):
    return [
        {"policy": policy, "task": "lift", "scene": scene, "episode": number, "success": won}
        for scene, each in outcomes.items()
        for number, won in enumerate(each)
    ]


@pytest.mark.parametrize(
    "real",
    [
        trials("a", Kitchen="1110"),
        trials("a", kitchen="1110", lab="00"),
        [{"policy": "a", "task": "lift", "scene": "kitchen", "success": "3/4"}],
    ],
)
def test_only_the_scenes_that_both_sides_have_are_compared(real):
    sim = trials("a", kitchen="1110", desk="0000") + trials("untried", kitchen="10", desk="11")
    rates, warnings = read(sim, real)
    assert rates == {("sim", "a"): (0.75, 4), ("real", "a"): (0.75, 4), ("sim", "untried"): (0.5, 2)}
    assert "the sim trials in 'desk', of 'a'; 'untried'" in " ".join(warnings)


def test_scenes_with_other_names_are_one_only_if_each_side_names_a_single_scene():
    sim, real = trials("a", scan="11"), trials("a", lab="10")
    rates, (warning,) = read(sim, real)
    assert rates == {("sim", "a"): (1.0, 2), ("real", "a"): (0.5, 2)} and "'scan' and 'lab'" in warning
    with pytest.raises(InputError, match="the scene is 'desk', 'scan' in simulation and 'lab'"):
        read(trials("a", scan="11", desk="00"), real)
    rates, (warning,) = read(sim + trials("b", scan="1"), real + trials("b", scan="1"))
    assert set(rates) == {("sim", "b"), ("real", "b")} and "'a' on 'lift', since the scene is" in warning


@pytest.mark.parametrize(
    ("heading", "number_format", "values"),
    [
        ("Success rate (%)", "0%", (0, 0.005, 1)),
        ("Success", "0.0%", (0, 0.005, 1)),
        ("Success rate (%)", '0"%"', (0, "0.5%", 100)),
    ],
)
def test_a_cell_formatted_as_a_percentage_is_read_as_it_shows(workbook, heading, number_format, values):
    lines = [["policy", "task", heading], *([name, "lift", v] for name, v in zip("abc", values, strict=True))]
    assert read_real(workbook(number_format, log=lines), "abc") == ([(0, None), (0.005, None), (1, None)], "")


def test_sheets_that_are_skipped_or_copied_are_named(workbook):
    lines = [["policy", "task", "success"], ["a", "lift", 1], ["a", "lift", 0]]
    rates, warnings = read_real(workbook("0%", monday=lines, again=lines, tuesday=lines[1:]))
    assert rates == [(0.5, 4)]
    assert "policy and task: 'tuesday'." in warnings and "'again' is an exact copy of 'monday'" in warnings


def test_a_merged_name_holds_for_its_rows_and_a_merged_result_counts_once(workbook):
    lines = [["policy", "task", "success"], ["a", "lift", 1], [None, None, 0], ["b", None, 1], ["b"]]
    rates, warnings = read_real(workbook(merged=("A2:A3", "B2:B5", "C4:C5"), log=lines), "ab")
    assert rates == [(0.5, 2), (1, 1)] and "no result" in warnings


@pytest.mark.parametrize("column", ["failure", "Notes", "operator comments", "duration (s)"])
def test_a_repeated_trial_is_refused_however_it_went(text, column):
    with pytest.raises(InputError, match="line 3 is the same trial"):
        read_real(text(f"trial,success,{column}", "1,1,", "1.0,0,5"))


def test_numbers_may_start_again_in_another_scene_or_on_another_day(text):
    assert read_real(text("trial,success,scene", "1,1,desk", "1,0,sink")) == ([(0.5, 2)], "")
    rates, warnings = read_real(text("trial,success,day", "1,1,Monday", "1,0,Friday"))
    assert rates == [(0.5, 2)] and "which differ in day" in warnings


@pytest.mark.parametrize(
    ("columns", "line", "doubt"),
    [
        ("success_rate,trials", "0.75,10", "line 2 (0.75 of 10 trials)"),
        ("success_rate,trials", "0,7", ""),
        ("success %,year", "70,2026", ""),
        ("success_rate,trials", "0.66,3", ""),
        ("success_rate,success %", "0.667,67", ""),
    ],
)
def test_a_doubtful_rate_is_named_and_a_sound_one_is_not(text, columns, line, doubt):
    _, warnings = read_real(text(columns, line))
    assert doubt in warnings if doubt else not warnings


@pytest.mark.parametrize(
    ("columns", "lines", "message"),
    [
        ("success_rate,notes", ["0,7"], "line 2: .* looks like 0,7 split"),
        ("success_rate,operator", ["0,75"], "looks like 0,75 split"),
        ("success %,notes", ["66,7"], "looks like 66,7 split"),
        ("success_rate,notes", ["66,7"], "looks like 66,7 split"),
        ("success_rate,success %", ["0.2,90"], "success_rate is '0.2'. But success_% is 90"),
        ("success_rate,success", ["0.2,0.9"], "success_rate is '0.2'. But success is 0.9"),
        ("scene,success_rate", ["desk,50%", "sink,1"], "line 3: .* 1% or 100%"),
    ],
)
def test_a_rate_that_could_mean_two_things_is_refused(text, columns, lines, message):
    with pytest.raises(InputError, match=message):
        read_real(text(columns, *lines))


@pytest.mark.parametrize(("name", "outcomes"), [("monday (2)", "10"), ("backup", "1101001110")])
def test_a_copied_sheet_is_not_counted_twice(workbook, name, outcomes):
    lines = [["policy", "task", "success"], *(["a", "lift", outcome] for outcome in outcomes)]
    with pytest.raises(InputError, match="exact copy of 'monday'"):
        read_real(workbook(monday=lines, **{name: lines}))


def test_a_policy_error_of_no_is_no_error(text):
    lines = [f"1,{cell}" for cell in ("No", "0", "-", "FALSE", "yes", "timeout", "fail")]
    rates, warnings = read_real(text("success,policy_error", *lines))
    assert rates == [(4 / 7, 7)] and "3 of 'a'" in warnings


def test_the_format_version_is_no_data_and_a_newer_one_is_refused(text):
    (row,) = read_rows(text("success,format_version", "1,1"), RESULTS_LAYOUT)
    assert list(row.cells) == ["policy", "task", "success"]
    with pytest.raises(NewerFormatError, match="line 2 has format_version 2"):
        read_real(text("renamed,format_version", "1,2"))


def test_an_evaluation_is_read_by_its_episodes():
    results = SimpleNamespace(rows=list, episode_rows=lambda: trials("a", desk="10"))
    assert [row["episode"] for row in read_rows(results, RESULTS_LAYOUT)] == ["0", "1"]
