"""Asks questions of tile IR, and copies it with changes."""
