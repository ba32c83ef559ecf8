"""The layouts in which people keep their results all give the same rates."""

import openpyxl
import pytest

from simbridge import InputError, correlate
from simbridge.correlation.matching import MAX_RESULTS, load_rates

SIM = "policy,task,successes,trials\nACT,lift,45,50\nb-1,lift,30,50\nc,lift,10,50\n"
REAL = {"ACT": 0.9, "b-1": 0.5, "c": 0.1}
LONG = "policy,task,{}\nACT,lift,{}\nb-1,lift,{}\nc,lift,{}\n"


@pytest.fixture
def save(tmp_path):
    def save_text(text, name="real.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save_text


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        for line in lines:
            sheet.append(line)
    book.save(path)
    return path


def read(*tables):
    warnings = []
    rates, _ = load_rates(tables, warnings)
    return {key: (round(rate.value, 9), rate.trials) for key, rate in rates.items()}, " ".join(warnings)


def mark_trials(separator, success, failure):
    """For each policy, the marks of its ten trials."""
    return [
        separator.join(success if n < 10 * rate else failure for n in range(10)) for rate in REAL.values()
    ]


def list_trials(columns, success, failure):
    """A table with a row for each trial, and each policy's failures first."""
    marks = zip(REAL, mark_trials("|", success, failure), strict=True)
    rows = [f"{policy},lift,{mark}\n" for policy, own in marks for mark in reversed(own.split("|"))]
    return f"policy,task,{columns}\n" + "".join(rows)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (list_trials("success", "1", ""), "line 2: success is empty. Only successes are marked"),
        ("policy,task,trial 1,trial 2\nACT,lift,1,almost\n", "success is 'almost'"),
        ("policy,metric,lift\nACT,collision rate,0.1\nc,collision rate,0.3\n", "metrics 'collision rate'"),
    ],
)
def test_a_table_that_would_give_false_rates_is_refused(save, text, cause):
    with pytest.raises(InputError, match=cause):
        read((save(SIM, "sim.csv"), "sim"), (save(text), "real"))


@pytest.mark.parametrize(
    ("text", "trials"),
    [
        ("policy,successes,trials\nACT,9,10\nb-1,5,10\nc,1,10\n", 10),
        ("Task,lift\nModel,Wins,Attempts\nACT,9,10\nb-1,5,10\nc,1,10\n", 10),
        (LONG.format("success_rate", 90, 50, 10), None),
        (LONG.format("success_rate,n", "90,10", "50,10", "10,10"), 10),
        (LONG.format("success", "9E-01", 0.5, 0.1), None),
        (LONG.format("SR (%)", "90 ± 3", "50 ± 5", "10 ± 3"), None),
        (LONG.format("result", "90% (9/10)", "5/10 (50%)", "1/10"), 10),
        (LONG.format("successes,failures", "9,1", "5,5", "1,9"), 10),
        (LONG.format("success,failure", "9,1", "5,5", "1,9"), 10),
        (LONG.format("success,n", "9,10", "5,10", "1,10"), 10),
        (LONG.format("# successes,# episodes", "9,10", "5,10", "1,10"), 10),
        (LONG.format("num_success,num_rollouts", "9,10", "5,10", "1,10"), 10),
        (LONG.format("failures,total", "1,10", "5,10", "9,10"), 10),
        (LONG.format("sim,real", "0.2,0.9", "0.3,0.5", "0.4,0.1"), None),
        (LONG.format("Sim (%),Real (%)", "20,90", "30,50", "40,10"), None),
        (LONG.format("sim_success,real_success,n_sim,n_real", "2,9,50,10", "3,5,50,10", "4,1,50,10"), 10),
        (
            "policy,task,scene,successes,trials\nACT,lift,k,2,2\nACT,lift,d,7,8\nb-1,lift,k,5,10\nc,lift,k,1,10",
            10,
        ),
        ("task,ACT,b-1,c,notes\nlift,0.9,0.5,0.1,2 dropped\n", None),
        ("Results\n\ntask;ACT;b-1;c;Average\nlift;90;50;10;50\n", None),
        ("policy,lift (n=10)\nACT,9\nb-1,5\nc,1\n", 10),
        ("policy,lift (n=10)\nACT,90\nb-1,50\nc,10\n", 10),
        ("policy,lift (/10),Total (/10)\nACT,9,9\nb-1,5,5\nc,1,1\n", 10),
        (LONG.format("Successes (out of 10)", 9, 5, 1), 10),
        ("task,policy,success\nlift,ACT,9/10\n,b-1,5/10\n,c,1/10\nlift,Average (3 policies),0.5\n", 10),
        (LONG.format("metric,value", "SR,0.9\nACT,lift,collisions,0.3", "SR,0.5", "SR,0.1"), None),
        (LONG.format(",".join(f"Trial {n}" for n in range(10)), *mark_trials(",", "✔️", "✗")), 10),
        (LONG.format("1,2,3,4,5,6,7,8,9,10", *mark_trials(",", "S", "F")), 10),
        (list_trials("success,failure mode", "1,", ",dropped"), 10),
        (list_trials("success,progress", "1,1", ",0.5"), 10),
        ("task,ACT,b-1,c,n\nlift,9,5,1,10\n", 10),
        ("task,ACT,b-1,c,Total\nlift,9,5,1,15\ntrials,10,10,10,30\n", 10),
        ("Policy \\ Task,lift,Mean\nACT,9/10,0.9\nb-1,5/10,0.5\nc,1/10,0.1\nMean,0.5,0.5\n", 10),
        ("policy,lift successes,lift trials\nACT,9,10\nb-1,5,10\nc,1,10\n", 10),
        ("policy,lift (sim),lift (real)\nACT,0.2,0.9\nb-1,0.3,0.5\nc,0.4,0.1\n", None),
        ("policy,lift,\n,sim,real\nACT,0.2,0.9\nb-1,0.3,0.5\nc,0.4,0.1\n", None),
        (",Sim,Real\npolicy,lift,lift\nACT,0.2,0.9\nb-1,0.3,0.5\nc,0.4,0.1\n", None),
        ("task,trial,ACT,b-1,c\n" + "".join(f"lift,{n},{n < 9},{n < 5},{n < 1}\n" for n in range(10)), 10),
        (
            "policy,task,n,outcome\n"
            + "".join(f"{p},lift,{n + 1},{int(n < 10 * r)}\n" for p, r in REAL.items() for n in range(10)),
            10,
        ),
    ],
)
def test_every_usual_layout_gives_the_same_rates(save, text, trials):
    rates, _ = read((save(SIM, "sim.csv"), "sim"), (save(text), "real"))
    real = {key[1:]: rate for key, rate in rates.items() if key[0] == "real"}
    assert real == {("lift", policy): (rate, trials) for policy, rate in REAL.items()}


@pytest.mark.parametrize("columns", ["success,n", "success,trials", "success,failure"])
def test_counts_of_zero_and_one_are_not_single_trials(save, columns):
    cells = ("1,9", "0,10", "1,9") if "failure" in columns else ("1,10", "0,10", "1,10")
    rates, _ = read((save(SIM, "sim.csv"), "sim"), (save(LONG.format(columns, *cells)), "real"))
    assert [rates["real", "lift", policy] for policy in REAL] == [(0.1, 10), (0, 10), (0.1, 10)]


def test_one_table_may_hold_both_sides_and_no_task(save):
    rates, warnings = read((save("policy,sim,real\na,0.9,4/5\nb,1,0/5\n"), None))
    assert warnings == "" and rates == {
        ("real", "task", "a"): (0.8, 5),
        ("real", "task", "b"): (0, 5),
        ("sim", "task", "a"): (0.9, None),
        ("sim", "task", "b"): (1, None),
    }


def test_sheets_name_the_tasks_of_a_workbook_without_a_task_column(save, tmp_path):
    sheets = {task: [["policy", "success"], ["c", cell]] for task, cell in (("Lift", "1/4"), ("push", "3/4"))}
    rates, _ = read((save(SIM, "sim.csv"), "sim"), (save_workbook(tmp_path / "real.xlsx", **sheets), "real"))
    assert (rates["real", "lift", "c"], rates["real", "push", "c"]) == ((0.25, 4), (0.75, 4))


def test_a_summary_sheet_is_not_added_to_the_trials_that_it_sums_up(save, tmp_path):
    trials = [["policy", "task", "success"], ["c", "lift", 1], ["c", "lift", 0]]
    book = save_workbook(tmp_path / "real.xlsx", pivot=[["policy", "lift"], ["c", 0.5]], trials=trials)
    rates, warnings = read((save(SIM, "sim.csv"), "sim"), (book, "real"))
    assert rates["real", "lift", "c"] == (0.5, 2) and "'pivot'" in warnings


@pytest.mark.parametrize(
    "total",
    [
        "Total,lift,85,150",
        "TOTAL:,,85,150",
        ",Grand Total,85,150",
        "all,lift,85,150",
        "Average,lift,28.33,50",
        "lift Total,,85,150",
        "c,All tasks,10,50",
    ],
)
def test_totals_are_left_out_and_named(save, total):
    plain, summed = save(SIM, "plain.csv"), save(SIM + total)
    rates, warnings = read((summed, "sim"), (summed, "real"))
    assert rates == read((plain, "sim"), (plain, "real"))[0]
    assert "totals or averages" in warnings and "line 5" in warnings


def test_a_total_under_trials_is_left_out_and_a_policy_called_all_is_kept(save):
    real = save("policy,task,episode,success\nall,lift,0,1\nall,lift,1,0\nall,lift,Total,1\nTotal,,,2\n")
    rates, _ = read((save(SIM + "all,lift,49,50", "sim.csv"), "sim"), (real, "real"))
    assert (rates["sim", "lift", "all"], rates["real", "lift", "all"]) == ((0.98, 50), (0.5, 2))


def test_a_trial_that_names_its_failure_has_failed(save):
    lines = ["0,1,", "1,,dropped", "2,1,", "3,,missed_grasp", "4,,", "5,,not run"]
    real = save("policy,task,episode,success,failure\n" + "".join(f"c,lift,{line}\n" for line in lines))
    rates, warnings = read((save(SIM, "sim.csv"), "sim"), (real, "real"))
    assert rates["real", "lift", "c"] == (0.5, 4) and "line 6" in warnings and "line 7" in warnings


def test_progress_is_compared_with_progress_and_never_with_success(save):
    real = save(LONG.format("Progress score", 0.9, "2/4", "25%"))
    with pytest.raises(InputError, match=r"real results give only progress.*Progress score"):
        correlate(sim=save(SIM, "sim.csv"), real=real)
    for text, name in (
        ("task,c\nlift,0.5", "progress.csv"),
        ("task,metric,c\nlift,Progress,0.5", "wide.csv"),
    ):
        with pytest.raises(InputError, match="real results give only progress"):
            correlate(sim=save(SIM, "sim.csv"), real=save(text, name))
    sim = [
        {"policy": policy, "task": "lift", "episode": number, "success": 0, "progress": mean + offset}
        for policy, mean in zip(REAL, (0.8, 0.4, 0.2), strict=True)
        for number, offset in enumerate((-0.1, 0.1))
    ]
    result = correlate(sim=sim, real=real)
    assert result.to_dict()["measure"] == "progress" and "mean progress" in str(result)
    assert [pair.sim for pair in result.pairs] == pytest.approx([0.8, 0.4, 0.2])
    assert [pair.real for pair in result.pairs] == [0.9, 0.5, 0.25]
    rates, _ = read((sim, "sim"), (save(LONG.format("success,progress", *["1/4,0.9"] * 3)), "real"))
    assert (rates["sim", "lift", "c"], rates["real", "lift", "c"]) == ((0, 2), (0.25, 4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Robot trials\nwho;what;how\nx;y;z\n", "its headings are who, what, how"),
        ("policy,task,reward\nc,lift,3\n", "columns policy, task, reward"),
        ("task,ACT,b-1,c\nlift,18,10,2\n", "under 'ACT'.*success is '18'.*columns are task, ACT, b-1, c"),
        ("policy,reward\nc,0.5\n", "No policy has both.*has policy, reward"),
        ("task,c,c\nlift,0.1,0.2\n", "'c' and 'c' hold the same"),
        ("model,checkpoint,task,success\nc,1,lift,1\n", "Several could name the policy"),
        (LONG.format("success_rate", 9, 5, 1), "success_rate is '9'"),
        (LONG.format("success_rate,trials", "18,20", "11,20", "2,20"), "success_rate is '18'"),
        ("policy,task,success,n\nc,lift,1,10\nc,lift,0,10\n", "line 3 repeats"),
        ("policy,success\nc,1/2\n", "columns policy, success, and none names the task.*'lift'; 'push'"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(save, text, message):
    with pytest.raises(InputError, match=message):
        read((save(SIM + "c,push,1,50", "sim.csv"), "sim"), (save(text), "real"))


@pytest.mark.slow
def test_too_many_results_are_refused():
    table = [{"policy": f"p{number}", "task": "lift", "success": 1} for number in range(MAX_RESULTS // 2 + 1)]
    with pytest.raises(InputError, match="limit is 10,000"):
        correlate(sim=table, real=table)
