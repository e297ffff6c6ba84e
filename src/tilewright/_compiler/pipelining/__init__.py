"""Overlaps an inferred kernel's loads, GEMMs and stores."""
