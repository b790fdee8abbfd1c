"""Awkward cases for the matmul kernels."""

from pallasbench import kernels
from pallasbench.edge_suite._edge import edge

EDGES = (
    edge("L1/matmul", "one_step", {"m": 8, "k": 64, "n": 64}),
    edge(  # No tile divides M or N, and the second block of a cluster can be wholly outside.
        "L1/matmul",
        "ragged",
        {"m": 328, "k": 384, "n": 320},
        kernels.MatmulConfig(tile_n=192, stages=2, cluster=2, band=1),
    ),
)
