"""Why a framework cannot run a problem on a target. Each gives the reason, or None."""

from pallasbench.task import Problem
from pallasbench.toolchain.gpus import Target


def lacks_fp8(problem: Problem, target: Target) -> str | None:
    gpu = target.gpu
    if gpu.capability >= 89:
        return None
    return f"fp8 needs compute capability 8.9 or newer; this GPU has {gpu.major}.{gpu.minor}"


def scores_do_not_fit(problem: Problem, target: Target) -> str | None:
    """For attention that keeps both its scores and their softmax in memory."""
    lengths = problem.lengths
    pairs = lengths["length"] ** 2 if "length" in lengths else lengths["queries"] * lengths["keys"]
    scores = lengths.get("batch", 1) * lengths["heads"] * pairs
    needed = 2 * scores * problem.outputs[0].dtype.itemsize
    if needed <= target.gpu.memory_bytes:
        return None
    return f"its scores take {needed / 1e9:.0f} GB, of {target.gpu.memory_bytes / 1e9:.0f} GB"
