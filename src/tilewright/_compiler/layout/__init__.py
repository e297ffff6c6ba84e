"""Chooses which thread holds which element."""
