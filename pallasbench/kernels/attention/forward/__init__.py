"""Attention's forward pass, on each GPU."""
