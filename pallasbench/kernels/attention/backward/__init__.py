"""Attention's backward pass, on each GPU."""
