"""JAX's own example matmuls, on tiles of the size that ours take at LARGE."""

from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as blackwell
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as hopper

from pallasbench import Implementation
from pallasbench.kernels.device import current_device


def example(a, b):
    if current_device().major > 9:
        return blackwell.matmul_kernel(a, b, blackwell.TuningConfig(128, 128, 64, 6, True, 32))
    hopper.get_num_sms = lambda: current_device().sms
    config = hopper.TuningConfig(128, 128, 64, 4, wg_dimension=hopper.MatmulDimension.N)
    return hopper.matmul(a, b, None, config)


TASKS = ()
IMPLEMENTATIONS = (Implementation(name="example", task="L1/matmul", function=example),)
