"""stalls.py SECONDS: does what stalls.c does, 30 frames deep."""

import sys
from time import monotonic


def measure(seconds: float, depth: int) -> list[tuple[float, float]]:
    if depth > 0:
        return measure(seconds, depth - 1)
    last = monotonic()
    start, stalls = last + 1, []
    while last < start + seconds:
        time = monotonic()
        if last > start and time - last > 3e-6:
            stalls.append((last, time))
        last = time
    return stalls


for stall in measure(float(sys.argv[1]), 28):
    print(*stall)
