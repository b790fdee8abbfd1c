"""The cudnn baseline's programs at LARGE, lowered for an H100. As a script, it compiles them."""

import functools
import json
import re
import sys

import jax

from pallasbench.task import Problem
from pallasbench.tasks import TASKS
from pallasbench.toolchain import deviceless
from pallasbench.toolchain.gpus import GPUS
from pallasbench_baselines import cudnn


def large(task):
    return Problem(next(t for t in TASKS if t.name == task), "LARGE", "bf16")


def staged(task):
    """The task's function and its arguments, of which only `starts` needs to have values."""
    problem, (baseline,) = large(task), (i for i in cudnn.IMPLEMENTATIONS if i.task == task)
    arrays = problem.inputs
    if task == "L3/varlen":
        draw = problem.task.inputs[3].draw
        arrays[3] = draw(jax.random.key(0), arrays[3].shape, problem.lengths["keys"])
    function = functools.partial(baseline.function, **problem.keywords)
    return function, baseline.runtime.stage(*arrays, **problem.keywords)


def lowered(function, arrays):
    return jax.jit(function).lower(*deviceless.place(arrays, GPUS["h100"]))


def operations(task):
    """In the optimised HLO. Only jax 0.11.2 gets so far: later ones build cuDNN's kernel too."""
    hlo = lowered(*staged(task)).compile().as_text()
    return re.findall(r"[})] ([a-z-]+)\([%\d]", hlo[hlo.index("\nENTRY") :].split("\n", 2)[2])


if __name__ == "__main__":
    print(json.dumps({task: operations(task) for task in sys.argv[1:]}))
