"""stalls.py SECONDS: does what stalls.c does, 30 frames deep."""

import sys
from time import monotonic


def measure(seconds: float, depth: int) -> float:
    if depth > 0:
        return measure(seconds, depth - 1)
    last = monotonic()
    start, lost = last + 1, 0.0
    while last < start + seconds:
        time = monotonic()
        if last > start and 5e-6 < time - last < 1e-3:
            lost += time - last
        last = time
    return lost / seconds


print(measure(float(sys.argv[1]), 28))
