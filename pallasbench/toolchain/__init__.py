"""GPU facts, interpreters and compilers: the only users of JAX's and Triton's private names."""
