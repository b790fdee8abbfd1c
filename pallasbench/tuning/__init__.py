"""The search for each kernel's fastest configuration, and the file that keeps the winners."""
