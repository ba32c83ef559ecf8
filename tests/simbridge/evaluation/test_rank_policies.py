import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "scripts" / "rank_policies.py"


def test_the_example_ranks_its_four_policies(boards_scene, capsys):
    runpy.run_path(str(SCRIPT))["main"](str(boards_scene.folder), "1")
    ranking = [line for line in capsys.readouterr().out.splitlines() if "/1 " in line]
    assert len(ranking) == 4
    assert ranking[0].split()[:3] == ["1-4", "expert", "1/1"]
    assert any("random" in row and "0/1" in row for row in ranking)
