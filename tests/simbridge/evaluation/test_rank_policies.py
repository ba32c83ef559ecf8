import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[3] / "scripts" / "rank_policies.py"


def test_the_example_ranks_its_four_policies(boards_scene, capsys):
    runpy.run_path(str(SCRIPT))["main"](str(boards_scene.folder), "3")
    ranking = [line for line in capsys.readouterr().out.splitlines() if "/3 " in line]
    assert len(ranking) == 4
    assert ranking[0].split()[:3] == ["1-4", "expert", "3/3"]
    assert ranking[-1].split()[1:3] in (["random", "0/3"], ["random", "1/3"])  # It may knock one in by luck.
