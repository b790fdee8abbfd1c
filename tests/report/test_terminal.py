import pytest
from rich.console import Console

from harness import timed
from pallasbench.report import terminal
from pallasbench.results.statistics import with_speedups


@pytest.mark.parametrize("width", [80, 200])
def test_no_name_or_figure_is_split(width, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "console", lambda: Console(width=width))
    task = "L2/rmsnorm_residual"
    results = [timed("pallas", range(1000, 1009), task), timed("xla", range(1500, 1509), task)]
    terminal.print_results(with_speedups(results), terminal.TIME_COLUMNS)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(task in line for line in lines)
    assert any("pallas measured 1,004.0 us 0.3% 1.34 1,604 48% 1.50x 1.50x" in s for s in lines)
