"""The Run record and its exports. Nothing here imports JAX."""
