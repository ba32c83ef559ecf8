import json
from importlib.util import find_spec

import pytest

from benchmarks.__main__ import DATA_FOLDERS, PARTS, run_part
from benchmarks.data_folder import list_real_scans
from benchmarks.product import RefusalError, run_simbridge
from simbridge.demo.tabletop import make_tabletop, write_scan


def test_every_listed_part_has_a_module():
    assert [part for part, module in PARTS.items() if not find_spec(f"benchmarks.{module}")] == []
    assert {part for parts in DATA_FOLDERS.values() for part in parts} <= PARTS.keys()


@pytest.mark.slow
def test_a_part_needs_only_its_own_folder_and_saves_its_table(real_data, tmp_path, capsys):
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "any.csv").symlink_to(real_data / "results" / "real2sim_eval.csv")
    run_part("correlation", tmp_path, tmp_path / "out")
    record = json.loads((tmp_path / "out" / "correlation.json").read_text())
    assert record["complete"]
    assert record["columns"][0] == "Table"
    assert {row[0] for row in record["rows"]} == {"any"}
    assert " | ".join(record["rows"][-1]) in capsys.readouterr().out


def test_a_part_whose_folder_is_missing_says_so(tmp_path, capsys):
    run_part("clutter", tmp_path, tmp_path / "out")
    assert "has no clutter/ folder" in capsys.readouterr().out
    assert not json.loads((tmp_path / "out" / "clutter.json").read_text())["complete"]


@pytest.mark.slow
def test_a_lone_scan_keeps_its_name(tmp_path):
    write_scan(make_tabletop(), tmp_path / "scans" / "desk", 1, 32, 24)
    assert list_real_scans(tmp_path) == [tmp_path / "scans" / "desk"]


@pytest.mark.slow
def test_a_refusal_carries_the_reason(tmp_path):
    with pytest.raises(RefusalError, match="does not exist"):
        run_simbridge("build", tmp_path / "nothing", "-o", tmp_path / "scene")
