"""Latent attention over a paged cache: dense, or sparse on packed FP8 rows."""
