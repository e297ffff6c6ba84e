"""Attention. Each `sm90_*` file is one schedule, and the other files are the parts that they are built from."""
