"""Brings tile IR into the few forms that the later stages know."""
