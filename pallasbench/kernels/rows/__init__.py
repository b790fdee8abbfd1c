"""The row family: kernels that reduce along the last axis."""
