"""Attention, and the softmax of its scores."""
