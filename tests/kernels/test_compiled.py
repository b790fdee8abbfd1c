"""What the compiler shows about every kernel, at every size, for every GPU that it supports."""

import re
import subprocess
import sys

import pytest
from jax._src.lib import cuda_path

import row_widths_suite
from harness import (
    CATALOGUE,
    OLDEST_PYTHON,
    SUITE,
    cli,
    needs,
    needs_oldest,
    results_in,
    run_in_workers,
)
from pallasbench import edge_suite, packages
from pallasbench.catalogue import Catalogue, Selection, Sources
from pallasbench.toolchain.gpus import GPUS, Mode

pytestmark = needs(packages.CUDA_PLUGIN)

PYTHONS = {"newest": sys.executable, "0.11.2": OLDEST_PYTHON}
TARGETS = [("newest", gpu) for gpu in GPUS] + [pytest.param("0.11.2", "h100", marks=needs_oldest)]


@pytest.mark.parametrize("size", ["SMALL", "MEDIUM", "LARGE"])
@pytest.mark.parametrize(("jax", "gpu"), TARGETS)
def test_every_kernel(jax, gpu, size, tmp_path):
    args = ("compile", "--gpu", gpu, "--size", size, "--impls", "pallas")
    done = cli(*args, cwd=tmp_path, python=PYTHONS[jax])
    assert done.returncode == 0, done.stdout + done.stderr
    assert ('"jax": "0.11.2"' in (tmp_path / "results/run.json").read_text()) == (jax == "0.11.2")

    results = results_in(tmp_path / "results")
    assert [task for task, _ in results] == list(SUITE.tasks)
    for result in results.values():
        on_tensor_cores = result["category"] in ("matmul", "attention")
        if on_tensor_cores and gpu != "h100":
            assert result["status"] == "unsupported"
            continue
        assert (result["status"], result["evidence"]) == ("ok", "compiled")
        assert result["spill_bytes"] == 0
        assert result["smem_bytes"] <= GPUS[gpu].smem_bytes
        assert re.fullmatch("[0-9a-f]{16}", result["fingerprint"])
        (ptx,) = (tmp_path / "results" / path for path in result["ptx"])
        assert f".target sm_{GPUS[gpu].capability}" in ptx.read_text()

        if on_tensor_cores:
            assert set(result["instructions"]) == {"wgmma", "tma_load", "tma_store"}
            assert result["wgmma_serialized"] is False
            assert result["registers"] == 168  # What setmaxnreg's figures assume.
        elif size != "SMALL":
            assert set(result["instructions"]) == {"load_16B", "store_16B"}
            assert result["registers"] <= 128  # Four blocks or more on an SM.
        if result["category"] == "attention":
            assert exponentials_while_a_wgmma_runs(ptx) >= 64


def exponentials_while_a_wgmma_runs(ptx):
    """ptxas is free to move the wait for P V above the softmax, which would end the overlap."""
    cubin = ptx.with_suffix(".cubin")
    subprocess.run([f"{cuda_path}/bin/ptxas", "-arch=sm_90a", ptx, "-o", cubin], check=True)
    sass = subprocess.check_output([f"{cuda_path}/bin/nvdisasm", cubin], text=True)
    window = re.search(r"DEPBAR\.LE gsb0, 0x1(.*?)DEPBAR\.LE gsb0, 0x0", sass, re.DOTALL)
    return window[1].count("MUFU.EX2")


def assert_compile_cleanly(cases, gpu, sources):
    groups = [[case] for case in cases]
    for outcome in run_in_workers(groups, mode=Mode.COMPILE, gpu=gpu, sources=sources):
        r = outcome.result
        assert (r.task, r.reason, r.spill_bytes, r.wgmma_serialized) == (r.task, None, 0, False)


@pytest.mark.parametrize(
    ("gpu", "dtype"), [("a100", "bf16"), ("h100", "bf16"), ("b200", "bf16"), ("h100", "f32")]
)
def test_no_row_width_spills(gpu, dtype):
    sources = Sources((row_widths_suite.__name__,))
    cases = Catalogue.load(sources).select(Selection(size="LARGE", dtype=dtype))
    assert_compile_cleanly(cases, gpu, sources)


def test_awkward_shapes_compile():
    cases = [CATALOGUE.case(task.name, "pallas", "SMALL", "f16") for task in edge_suite.TASKS]
    assert_compile_cleanly(cases, "h100", Sources((edge_suite.__name__,)))
