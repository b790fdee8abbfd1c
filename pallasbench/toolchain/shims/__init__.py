"""What the Mosaic GPU interpreter of jax 0.12.1 lacks. Each module's `install` adds one thing."""
