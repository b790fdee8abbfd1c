"""The matmul family: one kernel an architecture, handed a `Product`."""
