"""The tools behind the commands: they compute and return, and leave all printing to `_cli`."""
