"""Showing runs to people. Nothing here imports JAX."""
