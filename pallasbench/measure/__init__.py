"""Checking and timing cases, in worker processes."""
