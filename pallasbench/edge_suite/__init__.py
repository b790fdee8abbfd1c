"""Awkward shapes and values for the Pallas kernels. These are checked, never benchmarked."""

from pallasbench.edge_suite import attention, decode, matmul, rows, streaming

TASKS, IMPLEMENTATIONS = zip(
    *streaming.EDGES, *rows.EDGES, *matmul.EDGES, *attention.EDGES, *decode.EDGES, strict=True
)
