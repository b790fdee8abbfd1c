import subprocess
import sys
from dataclasses import replace

import pytest

from harness import ROOT, SUITE, results_in, timed
from pallasbench.cli import gpu_check
from pallasbench.results.record import Run, Status
from pallasbench.results.statistics import with_speedups
from pallasbench.toolchain.gpus import Mode
from pallasbench.tuning.store import Entry


@pytest.mark.matrix
def test_it_saves_resumes_and_sets_stale_results_aside(tmp_path):
    def check(*arguments):
        script = [sys.executable, ROOT / "scripts/gpu_check.py", tmp_path, "--tasks", *arguments]
        return subprocess.run(script, capture_output=True, text=True)

    late = check("L1/add", "--budget", "0.001")
    assert late.returncode == 1
    assert "did not finish" in late.stdout

    first = check("L1/add")
    assert first.returncode == 0, first.stdout + first.stderr
    assert "no kernel's speed was measured" in first.stdout
    before = results_in(tmp_path)

    second = check("L1/add", "L1/gelu")
    assert "L1/gelu pallas" in second.stderr
    assert "L1/add" not in second.stderr
    assert results_in(tmp_path)["L1/add", "xla"] == before["L1/add", "xla"]
    assert len(results_in(tmp_path, "correctness.json")) == 2

    (tmp_path / "stamp.txt").write_text("other code")
    assert "changed" in check("L1/add", "--budget", "0.001").stdout
    (kept,) = tmp_path.glob("run.*.json")
    assert len(results_in(tmp_path, kept.name)) == 2 * len(before)


def test_on_a_gpu_every_kernel_is_checked_and_then_timed_at_large():
    correctness, speed = gpu_check._stages(Mode.GPU, [])
    assert correctness.settings.sampling is None
    checked = [case.problem.task.name for case in correctness.cases]
    kernels = {task for task, impl in SUITE.implementations if impl == "pallas"}
    assert set(checked[: len(kernels)]) == kernels < set(checked)  # The awkward cases come after.
    assert {case.problem.size for case in speed.cases} == {"LARGE"}
    planned = [(case.problem.task.name, case.implementation.name) for case in speed.cases]
    assert sorted(planned) == sorted(SUITE.implementations)


def test_every_family_is_timed_before_any_is_timed_twice():
    cases = gpu_check._stages(Mode.GPU, [])[1].cases
    kernels = (case for case in cases if not case.implementation.baseline)
    families = [(c.problem.task.category, c.implementation.configure.__self__) for c in kernels]
    assert set(families[: len(set(families))]) == set(families)


def test_resuming_redoes_what_is_missing_or_retuned_and_then_what_failed():
    tasks = ["L1/matmul", "L1/softmax", "L1/gelu", "L1/add"]
    cases = [SUITE.case(task, "pallas", "LARGE", "bf16") for task in tasks]
    failed, retuned, done = (timed("pallas", [1], task, config={"n": 1}) for task in tasks[:3])
    earlier = Run(None, [replace(failed, status=Status.TIMEOUT), retuned, done], [], False)
    entries = [
        Entry(gpu=r.device, task=r.task, impl=r.impl, dtype=r.dtype, shape=r.shape, config={"n": n})
        for r, n in ((retuned, 2), (done, 1))
    ]
    stage, stored = gpu_check._Stage("", cases, None), {entry.key: entry for entry in entries}
    to_do = gpu_check._to_do(stage, earlier, stored, done.device)
    assert [case.problem.task.name for case in to_do] == ["L1/softmax", "L1/add", "L1/matmul"]


def test_the_closing_table(capsys):
    results = [
        timed("pallas", [600] * 9),
        timed("xla", [660] * 9),
        timed("pallas", [1400], "L1/matmul"),
    ]
    gpu_check._summarise({"run.json": Run(None, with_speedups(results), [], True)}, Mode.GPU, 3000)
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "pallas" in line]
    assert rows[0][-5:] == ["2,684", "80%", "1.10x", "1.10x", "89%"]
    assert rows[1][-3:] == ["785", "288", "79%"]
