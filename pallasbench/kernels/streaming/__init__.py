"""Kernels that move each byte once, with no reduction along a row."""
