"""The parts that kernels share. They are ordinary code in the tile language."""
