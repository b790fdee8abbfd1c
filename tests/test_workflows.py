import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness import ROOT, checkout_environment
from histories import git, kernel, run_of

WORKFLOWS = sorted((ROOT / ".github/workflows").glob("*.yml"))
STEPS = yaml.safe_load((ROOT / ".github/workflows/gpu-benchmark.yml").read_text())["jobs"][
    "benchmark"
]["steps"]


@pytest.mark.parametrize("linter", [["actionlint"], ["zizmor", "--offline"]], ids=lambda c: c[0])
def test_the_linters_pass(linter):
    folders = [str(Path(sys.executable).parent), str(ROOT / ".venv-tools/bin"), *os.get_exec_path()]
    if not (program := shutil.which(linter[0], path=os.pathsep.join(folders))):
        pytest.skip(f"{linter[0]} is not installed")
    done = subprocess.run([program, *linter[1:], *WORKFLOWS], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_what_finished_is_published_even_after_a_failure():
    benchmark = next(i for i, step in enumerate(STEPS) if "run_benchmark.py" in step.get("run", ""))
    after = STEPS[benchmark + 1 :]
    assert len(after) == 7
    assert all("always()" in step["if"] or "!cancelled()" in step["if"] for step in after)


@pytest.mark.parametrize(
    ("levels", "message"), [("1 2 3", "no NVIDIA GPU"), ("1; touch pwned", "invalid int value")]
)
def test_the_benchmark_step_insists_on_a_gpu_and_keeps_inputs_as_text(levels, message, tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    script = next(step["run"] for step in STEPS if step.get("name") == "Check and time")
    environment = os.environ | {"LEVELS": levels, "SIZE": "MEDIUM", "HISTORY": "history"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "pwned").exists()


def test_the_gates_steps_in_order_on_a_real_repository(tmp_path):
    git(tmp_path, "init", "--quiet", "--bare", "remote")
    git(tmp_path, "clone", "--quiet", "remote", "clone")
    clone = tmp_path / "clone"
    (clone / ".venv").symlink_to(sys.prefix)
    (clone / "scripts").symlink_to(ROOT / "scripts")
    environment = checkout_environment(HISTORY="history", GITHUB_STEP_SUMMARY="summary.md")

    def step(name):
        script = next(x["run"] for x in STEPS if x.get("name", "").startswith(name))
        return subprocess.run(["bash", "-ec", script], cwd=clone, env=environment).returncode

    (clone / "pallasbench.toml").write_text("alert_threshold = 150")
    for index, time_us in enumerate((100, 160)):
        run_of(index, kernel(time_us)).write(clone / "results/run.json")
        names = ("Fetch", "Judge", "Store", "Report on", "Create gh-pages", "Report to Slack")
        assert [step(name) for name in names] == [0, index, 0, 0, 0, 0]
    assert "**regression**" in (clone / "summary.md").read_text()
