"""Attention over a KV cache: dense, paged and latent."""
