import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness import ROOT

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
    assert len(after) == 3
    assert all("always()" in step["if"] or "!cancelled()" in step["if"] for step in after)


@pytest.mark.parametrize(
    ("levels", "message"), [("1 2 3", "no NVIDIA GPU"), ("1; touch pwned", "invalid int value")]
)
def test_the_benchmark_step_insists_on_a_gpu_and_keeps_inputs_as_text(levels, message, tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    script = next(step["run"] for step in STEPS if step.get("name") == "Check and time")
    environment = os.environ | {"LEVELS": levels, "SIZE": "MEDIUM"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "pwned").exists()
