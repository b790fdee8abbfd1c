"""The baselines that Pallas kernels are compared with. Each imports its framework only when run."""

from pallasbench_baselines import cudnn, fa4, sdpa, torch_ops, triton_ops, xla

TASKS = ()
IMPLEMENTATIONS = (
    *xla.IMPLEMENTATIONS,
    *triton_ops.IMPLEMENTATIONS,
    *torch_ops.IMPLEMENTATIONS,
    *sdpa.IMPLEMENTATIONS,
    *cudnn.IMPLEMENTATIONS,
    *fa4.IMPLEMENTATIONS,
)
