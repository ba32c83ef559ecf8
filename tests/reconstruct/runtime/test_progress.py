import re
import threading
from io import StringIO

from reconstruct.runtime import progress


class Screen(StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def write(self, text):
        count = super().write(text)
        self.written.set()
        return count


def test_a_slow_step_says_what_it_is_doing_and_a_quick_one_is_silent(monkeypatch):
    screen = Screen()
    monkeypatch.setattr("sys.stderr", screen)
    with progress.report_if_slow("Quick"):
        pass
    with progress.report_if_slow("Outer"), progress.report_if_slow("Fitting") as activity:
        for number in activity.count(range(3), 3):
            assert number < 2 or screen.written.wait(60)
    assert screen.getvalue().startswith("Fitting (2/3): ")


def test_a_log_gets_the_count_and_the_time_left_and_then_the_end(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", -1.0)
    assert list(progress.track("ab", "Fusing")) == ["a", "b"]
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(r"Fusing: 1/2, \d+ s left\nFusing: 2/2, 0 s left\nFusing: done in \d+ s\n", err)
