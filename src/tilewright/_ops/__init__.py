"""The public functions: each checks its arguments, chooses a configuration and launches a kernel."""
