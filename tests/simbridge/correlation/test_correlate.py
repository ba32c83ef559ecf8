import json
import subprocess
import sys
from datetime import date
from types import SimpleNamespace

import numpy as np
import openpyxl
import pytest
from PIL import Image
from scipy import stats

from simbridge import InputError, correlate
from simbridge.correlation.metrics import METRICS
from tests.simbridge.reports.pages import read_page

SIM = {"007": 0.9, "act": 0.5, "dp": 0.6, "π0": 0.1}
REAL = {"007": 0.8, "act": 0.7, "dp": 0.4, "π0": 0.0}
COUNTS = "policy,task,successes,trials\n007,lift,8,10\nact,lift,7,10\ndp,lift,4,10\nπ0,lift,0,10\n"


def rows(rates, task="lift", **columns):
    rates = rates if isinstance(rates, dict) else dict(zip("abcdefgh", rates, strict=False))
    return [{"policy": name, "task": task, "success_rate": rate, **columns} for name, rate in rates.items()]


def saved(tmp_path, text, name="real.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


def command(*arguments):
    line = [sys.executable, "-X", "importtime", "-m", "simbridge", *arguments]
    return subprocess.run(line, capture_output=True, text=True)


def test_figures_match_scipy_and_a_worked_mmrv():
    lift = correlate(sim=rows(SIM), real=rows(REAL)).to_dict()["tasks"]["lift"]
    sim, real = list(SIM.values()), list(REAL.values())
    assert lift["pearson"] == pytest.approx(stats.pearsonr(sim, real).statistic)
    assert lift["spearman"] == pytest.approx(stats.spearmanr(sim, real).statistic)
    assert lift["mmrv"] == pytest.approx(2 * 0.3 / 4)  # Only act and dp are swapped, and are 0.3 apart.
    assert (lift["pairwise_agreement"], lift["bias"], lift["regret"]) == pytest.approx((5 / 6, 0.05, 0))


def test_figures_match_their_definitions_whatever_the_ties():
    sims, reals = np.random.default_rng(0).integers(0, 5, (2, 100, 9)) / 4
    found = {name: figure(sims, reals) for name, figure in METRICS.items()}
    for index, (sim, real) in enumerate(zip(sims, reals, strict=True)):
        swapped = (sim[:, None] > sim) != (real[:, None] > real)
        assert found["mmrv"][index] == pytest.approx((np.abs(real[:, None] - real) * swapped).max(1).mean())
        assert found["spearman"][index] == pytest.approx(stats.spearmanr(sim, real).statistic)
        assert found["kendall"][index] == pytest.approx(stats.kendalltau(sim, real).statistic)
        assert found["regret"][index] == pytest.approx(real.max() - real[sim == sim.max()].mean())


def test_a_tie_in_simulation_counts_against_the_better_real_policy_alone():
    pooled = correlate(sim=rows([0.1 + 0.2, 0.3, 0.9]), real=rows([0.5, 0.2, 0.8])).to_dict()["pooled"]
    assert pooled["mmrv"] == pytest.approx(0.3 / 3)
    assert pooled["spearman"] == pytest.approx(np.sqrt(3) / 2)


@pytest.fixture(scope="module")
def published_reports(real_data):
    tables = ("simpler", "real2sim_eval")
    return {table: correlate(real_data / "results" / f"{table}.csv").to_dict() for table in tables}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "over", "pearson", "mmrv"),
    [
        ("simpler", "google_robot_pick_coke_can", 0.975, 0.031),
        ("simpler", "google_robot_move_near", 0.856, 0.111),
        ("simpler", "mean_over_tasks", 0.883, 0.042),
        ("simpler", "pooled", 0.907, 0.201),
        ("real2sim_eval", "toy_packing", 0.944, 0.068),
        ("real2sim_eval", "rope_routing", 0.901, 0.154),
        ("real2sim_eval", "t_block_pushing", 0.915, 0.125),
    ],
)
def test_published_tables_give_their_known_figures(published_reports, table, over, pearson, mmrv):
    report = published_reports[table]
    figures = (report | report["tasks"])[over]
    assert (round(figures["pearson"], 3), round(figures["mmrv"], 3)) == (pearson, mmrv)
    assert report["warnings"] == []


def test_undefined_figures_are_null_with_the_reason_and_stay_out_of_the_mean():
    sim = rows(SIM) + rows([0.1, 0.9], "few") + rows([1, 1, 1], "flat")
    real = rows(REAL) + rows([0.2, 0.7], "few") + rows([0.2, 0.4, 0.6], "flat")
    result = correlate(sim=sim, real=real)
    report = result.to_dict()
    few, flat, lift = report["tasks"].values()
    assert (few["pearson"], few["mmrv"], few["reasons"]["mmrv"]) == (None, None, "fewer than three policies")
    assert (flat["pearson"], flat["spearman"], flat["mmrv"]) == (None, None, pytest.approx(0.2))
    assert report["mean_over_tasks"]["pearson"] == lift["pearson"]
    assert report["mean_over_tasks"]["reasons"]["pearson"] == "leaves out few, flat"
    assert "the simulated rates are constant" in str(result)


@pytest.mark.parametrize(
    "text",
    [
        COUNTS,
        "\ufeff" + COUNTS.replace(",", ";").replace("\n", "\r\n"),
        "Real trials, March\n\n" + COUNTS.replace(",", "\t") + "\t\t\t\n",
        COUNTS.replace(",", " , ").replace("policy", " Policy").replace("trials", "TRIALS"),
        "Task;Policy;Success Rate;Note\nlift;007;0,8;a,b\nlift;act;70 %\nlift;dp;.4\nlift;π0;0\n",
        COUNTS.encode("utf-16"),
        COUNTS.replace("\n", "\r").encode("utf-16-le"),
        "policy,task,success\n007,lift,8/10\nact,lift,7 of 10\ndp,lift,40%\nπ0,lift,0 / 10\n",
        "sep=;\nPolicy;Task;Success rate (%)\n007;lift;80\nact;lift;70,0\ndp;lift;40 %\nπ0;lift;0\n",
        json.dumps(rows(REAL)),
        json.dumps({"lab": "B", "real": rows(REAL)}),
        "\n".join(map(json.dumps, rows(REAL))),
        json.dumps({"policy": [*REAL], "task": ["lift"] * 4, "successRate": [*REAL.values()]}),
        "policy,task,episode,success\n"
        + "".join(
            f"{name},lift,{n},{int(n < 10 * rate)}\n" for name, rate in REAL.items() for n in range(10)
        ),
    ],
)
def test_every_shape_and_spelling_of_a_table_gives_the_same_rates(tmp_path, text):
    report = correlate(sim=rows(SIM), real=saved(tmp_path, text)).to_dict()
    assert {pair["policy"]: pair["real"] for pair in report["pairs"]} == REAL
    assert report["warnings"] == []


@pytest.mark.parametrize(("name", "encoding"), [("modèle naïf", "cp1252"), ("подъём", "cp1251")])
def test_a_windows_code_page_keeps_its_letters(tmp_path, name, encoding):
    real = saved(tmp_path, COUNTS.replace("π0", name).encode(encoding))
    assert correlate(sim=rows({name: 0.5}), real=real).pairs[0].policy == name


def test_a_workbook_is_read_as_it_shows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes, with no table"])
    for side, rates in (("Sim", SIM), ("Real", REAL)):
        sheet = book.create_sheet(side)
        for line in (["March"], [], [None, "Policy", "Task", "Success rate"]):
            sheet.append(line)
        for name, rate in rates.items():
            sheet.append([None, 7 if name == "007" else name, "lift", rate])
        sheet["B4"].number_format, sheet["D4"].number_format = "000", "0%"
    book.save(tmp_path / "both.xlsx")
    report = correlate(tmp_path / "both.xlsx").to_dict()
    assert report["format_version"] == 1 and "'Sheet'" in report["warnings"].pop()
    assert report == correlate(sim=rows(SIM), real=rows(REAL)).to_dict()
    for value, message in (
        (date(2026, 7, 10), "turns 7/10 into a date"),
        ("=8/10", "row 4: success_rate is '=8"),
    ):
        sheet["D4"] = value
        book.save(tmp_path / "both.xlsx")
        with pytest.raises(InputError, match=message):
            correlate(tmp_path / "both.xlsx")


def test_letter_case_is_ignored_unless_a_table_tells_names_apart_by_it():
    found = correlate(sim=rows(SIM), real=rows({"ACT": 0.7}, "Lift"))
    assert [(pair.task, pair.policy) for pair in found.pairs] == [("lift", "act")]
    assert "'act' and 'ACT'" in "".join(found.warnings)
    both = rows({"a": 0.1, "A": 0.9})
    assert [(pair.sim, pair.real) for pair in correlate(sim=both, real=both).pairs] == [
        (0.9, 0.9),
        (0.1, 0.1),
    ]


def test_a_domain_column_several_tables_and_an_evaluation_all_say_the_same():
    sim, real = rows(SIM, domain="sim"), rows(REAL, domain="Real")
    expected = correlate(sim + real).to_dict()
    assert correlate(real[:1], sim, real[1:]).to_dict() == expected
    assert correlate(real, sim=SimpleNamespace(rows=lambda: rows(SIM))).to_dict() == expected


def test_counts_replace_a_coarsely_rounded_rate():
    real = rows({"a": 0.3}, successes=1, trials=3)
    assert correlate(sim=rows([0.5]), real=real).pairs[0].real == 1 / 3


def test_rows_that_are_left_out_are_named():
    real = rows({"007": 0.8, "act2": 0.7, "dp": None}) + rows({"π0": 0.2}, domain="sim")
    warnings = "\n".join(correlate(sim=rows(SIM), real=real).warnings)
    assert "no real result: 'act' (is it 'act2'?), 'dp', 'π0'" in warnings
    assert "no sim result: 'act2'" in warnings
    assert "no result: the real table, row 3" in warnings
    assert "domain says otherwise: the real table, row 4" in warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("who,what,success\n", "no header with policy and task: its headings are who, what, success"),
        ("policy,task,success\n", "no rows"),
        ("policy,task,score\nact,lift,1\n", "It needs policy, task"),
        ("policy,task,success,Success\nact,lift,1,0\n", "more than one success column"),
        ("policy,task,success_rate\nact,lift,70\ndp,lift,0.5\n", "line 2: success_rate is '70'"),
        ("policy,task,success_rate\nact,lift,-0.1\n", "success_rate is '-0.1'"),
        ("policy,task,success_rate\nact,lift,nan\n", "success_rate is 'nan'"),
        ("policy,task,success_rate\nact,lift,0,7\n", "4 values under 3 headings"),
        ('policy,task,success,note\nact,lift,1,"oh\nact,lift,0,\n', "line 2 is not valid CSV"),
        ("policy,task,success\nact,lift,7\n", "success is '7'"),
        ("policy,task,success,trials\nact,lift,11,10\n", "cannot exceed"),
        ("policy,task,success\n,lift,1\n", "policy is empty"),
        ("policy,task,success,domain\nact,lift,1,lab\n", "domain is 'lab'"),
        ("policy,task,episode,success\nact,lift,0,1\nact,lift,0,1\n", "line 3 is the same trial"),
        ("policy,task,successes,trials,success_rate\nact,lift,7,10,0.2\n", "not 7 of 10"),
        ("policy,task,episode,success\nact,lift,0,1\nact,lift,0,0\n", "line 3 is the same trial"),
        ("policy,task,success_rate (%)\nact,lift,0.7\n", "a share or a percentage"),
        ("policy,task,successes,trials\nact,lift,7/10,20\n", "contradicts the row's other counts"),
        ("policy,task,success\nact,lift,11/10\n", "cannot exceed"),
        ('[{"policy": "act", ', "not valid JSON"),
        (b"PK\x03\x04 and no more", "not an XLSX workbook"),
        (COUNTS + "x,lift,11,10\n", "cannot exceed"),
        (COUNTS + "x,lift,0,0\n", "trials is '0'"),
        (COUNTS + "x,lift,1,1.000\n", "trials is '1.000'"),
        (COUNTS + "act,lift,1,10\n", "line 6 repeats the real result for 'act'"),
        (COUNTS.replace("lift", "push"), "No policy has both"),
    ],
)
def test_a_doubtful_table_is_refused_by_file_and_value(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        correlate(sim=rows(SIM), real=saved(tmp_path, text))
    assert "real.csv" in str(refusal.value)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ((), "No table"),
        ((rows(SIM),), "--sim and --real"),
        ((rows(SIM, domain="sim"),) * 2, "table 2, row 1 repeats"),
        (("absent.csv",), "Cannot read absent.csv"),
        ((0.5,), "does not hold rows"),
    ],
)
def test_arguments_that_make_no_study_are_refused(tables, message):
    with pytest.raises(InputError, match=message):
        correlate(*tables)


@pytest.mark.slow
def test_the_command_writes_json_and_a_plot_without_pytorch_or_open3d(tmp_path):
    table = saved(tmp_path, COUNTS.replace("lift", r"_lift $\bad$").replace("act", "<img src=x>|[a](b)"))
    result = command("correlate", "--sim", table, "--real", table, "--json", "-o", tmp_path / "out")
    assert json.loads(result.stdout) == correlate(sim=table, real=table).to_dict()
    assert (tmp_path / "out" / "correlation.json").read_text() == result.stdout
    assert np.asarray(Image.open(tmp_path / "out" / "scatter.png")).std() > 0
    page = read_page(tmp_path / "out" / "report.html")
    assert page.addresses() == set() and "<img src=x>|[a](b)" in [
        row[0] for row in page.section("rates").rows()
    ]
    assert r"| \<img src=x\>\|\[a\](b) |" in (tmp_path / "out" / "report.md").read_text()
    for run in (result, command("--help")):
        imported = {line.split("|")[-1].strip().partition(".")[0] for line in run.stderr.splitlines()}
        assert run.returncode == 0 and "typer" in imported
        assert not imported & {"torch", "open3d", "pybullet"}


@pytest.mark.slow
def test_the_command_refuses_tables_that_share_no_row_and_leaves_nothing(tmp_path):
    sim, real = saved(tmp_path, COUNTS.replace("lift", "push"), "sim.csv"), saved(tmp_path, COUNTS)
    result = command("correlate", "--sim", sim, "--real", real, "--json", "-o", tmp_path / "out")
    assert (result.returncode, result.stdout) == (2, "")
    assert "error: No policy has both" in result.stderr
    assert sorted(tmp_path.iterdir()) == [real, sim]
