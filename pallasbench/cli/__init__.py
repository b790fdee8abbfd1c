"""The command line: one file a command. Each imports JAX only once it has been chosen."""
