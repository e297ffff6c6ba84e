"""Who has served this process's calls, for `tilewright run --report`."""

from collections import Counter

# Under the keys "kernel", "pytorch" and "real", which is the library that a drop-in stands for.
served: Counter[str] = Counter()
