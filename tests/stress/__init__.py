"""Random calls of every operation on a busy GPU. `python -m stress --help` has the options.

A *round* fixes the options that choose a kernel, and a scale for the sizes. Its *trials* draw the rest.
"""
