"""Latent attention over paged caches, and the packed FP8 caches that it reads."""
