"""Awkward cases for the streaming kernels."""

from pallasbench.edge_suite._edge import matrix_edge

EDGES = (
    matrix_edge("L1/add", "odd_size", 7, 1001),  # The last elements are not 16-byte aligned.
    matrix_edge("L1/gelu", "under_a_tile", 1, 129),
)
