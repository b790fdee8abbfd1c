"""Refuses a one-dimensional store that hangs over the end of its axis.

The interpreter would clip it there. Mosaic makes it a plain bulk copy, which is clipped only at the
end of the whole array, and so overwrites the start of the next row.
"""

from typing import Any

from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

from pallasbench.toolchain.shims._hooks import locate


def install() -> None:
    store = gpu_callbacks.copy_smem_to_gmem

    @gpu_callbacks.fail_on_exception
    def checked_store(**call: Any) -> Any:
        key, access = locate(call["dst_allocation_key_as_array"], call["dst_transforms"])
        *rows, length = gpu_callbacks._get_shared_memory().buffer_shape_and_dtype(key).shape
        *row, last = access.range
        in_one_row = len(access.shape) == 1 and isinstance(last, slice)
        if in_one_row and last.stop > length and row != [count - 1 for count in rows]:
            raise IndexError(
                f"a store to {last.start}:{last.stop} of a row of {length} would run on into the "
                "next row on a GPU"
            )
        return store(**call)

    gpu_callbacks.copy_smem_to_gmem = checked_store
