"""Runs thread IR on the CPU, and reports races, deadlocks and bad accesses with their source lines."""
