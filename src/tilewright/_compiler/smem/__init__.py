"""Lets tiles share bytes, and orders the accesses to memory."""
