"""Multi-head latent attention, in which one row of a cache is both key and value for all heads."""
