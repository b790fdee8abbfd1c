"""Triton kernels, one file a family. Shapes are constants, as they are for Pallas and XLA.

Importing any of these imports Triton, so `triton_ops` does it only when a case runs.
"""
