"""Each command does its slow work inside steps that report progress."""

import pytest

from reconstruct.runtime import progress
from simbridge.cli.main import app
from tests.simbridge.scenes import Thing, block, write_scene

pytestmark = pytest.mark.slow

TABLE = "policy,task,sim,real\na,lift,0.2,0.1\nb,lift,0.5,0.6\nc,lift,0.9,0.7\n"


class StartedSteps(list):
    """The stack of running steps, which also remembers each one that was ever on it."""

    def __init__(self):
        super().__init__()
        self.descriptions = set()

    def append(self, activity):
        self.descriptions.add(activity.description)
        super().append(activity)


@pytest.mark.parametrize(
    ("command", "steps", "loops"),
    [
        ("edit scene edits.toml", {"Settling the objects", "Placing the robot", "Writing the report"}, []),
        ("grade scene", {"Grading the scene"}, []),
        ("export scene --to glb -o out", {"Exporting to glb"}, []),
        ("correlate both.csv -o out", {"Matching the results", "Correlating", "Writing the report"}, []),
        (
            "eval scene --task reach --policy expert --episodes 2 --videos 0 --real-starts 0 -o out",
            {"Preparing scenes and tasks", "Grading scenes", "Writing tables"},
            ["Running episodes: done"],
        ),
        (
            "collect scene --task reach --episodes 2 --observation state --workers 1 -o out",
            {"Preparing the task"},
            ["Collecting episodes: done"],
        ),
    ],
    ids=["edit", "grade", "export", "correlate", "eval", "collect"],
)
def test_a_command_reports_its_slow_steps(tmp_path, monkeypatch, capsys, command, steps, loops):
    write_scene(tmp_path / "scene", {"box": Thing(block(0.04, 0.04, 0.04))})
    (tmp_path / "edits.toml").write_text("objects.box.mass = 0.05")
    (tmp_path / "both.csv").write_text(TABLE)
    started = StartedSteps()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SIMBRIDGE_DEVICE", "cpu")
    monkeypatch.setattr(progress, "_activities", started)
    app(command.split(), standalone_mode=False)
    assert steps <= started.descriptions
    log = capsys.readouterr().err
    assert all(line in log for line in loops)
