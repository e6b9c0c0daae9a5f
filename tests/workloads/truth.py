"""truth.py MODE SECONDS: prints when each of its functions ran, as `TID START END LEAF CALLER`.

The modes are `mix` (work of 10 us to 10 ms, and zlib), `io` (200 us of work, then a sleep),
`threads` (one thread of each), `fork` (the same in two processes) and `asyncio`.
"""

import asyncio
import os
import sys
import threading
import zlib
from time import monotonic_ns, sleep

DATA = os.urandom(20_000)
WARM_UP_NS = 400_000_000


def tiny():
    start, total = monotonic_ns(), 0
    for number in range(300):
        total += number
    return start, monotonic_ns()


def short():
    start, total = monotonic_ns(), 0
    for number in range(3_000):
        total += number
    return start, monotonic_ns()


def medium():
    start, total = monotonic_ns(), 0
    for number in range(30_000):
        total += number
    return start, monotonic_ns()


class Cart:
    def dedupe(self):
        start, total = monotonic_ns(), 0
        for number in range(300_000):
            total += number
        return start, monotonic_ns()


def compress():
    start = monotonic_ns()
    zlib.compress(DATA)
    return start, monotonic_ns()


def rest():
    start = monotonic_ns()
    sleep(0.0005)
    return start, monotonic_ns()


def left(leaf):
    return leaf()


def right(leaf):
    return leaf()


ROUNDS = {
    "mix": [tiny] * 200 + [short] * 40 + [medium] * 6 + [Cart().dedupe] + [compress] * 6,
    "io": [short, short, rest],
}


def nest(depth, leaves, calls):
    if depth > 0:
        return nest(depth - 1, leaves, calls)
    for leaf in leaves:
        caller = left if len(calls) % 7 < 3 else right
        calls.append((caller(leaf), leaf, caller))
    return None


def report(calls, since):
    tid = os.readlink("/proc/thread-self").split("/")[-1]
    for (start, end), leaf, caller in calls:
        if start > since:
            os.write(1, f"{tid} {start} {end} {leaf.__qualname__} {caller.__name__}\n".encode())


def run(mode, seconds):
    since, calls = monotonic_ns() + WARM_UP_NS, []
    while monotonic_ns() < since + seconds * 1e9:
        nest(25, ROUNDS[mode], calls)
    report(calls, since)


async def serve(mode, seconds):
    since, calls = monotonic_ns() + WARM_UP_NS, []
    while monotonic_ns() < since + seconds * 1e9:
        nest(5, ROUNDS[mode], calls)
        await asyncio.sleep(0)
    report(calls, since)


async def serve_both(seconds):
    await asyncio.gather(serve("mix", seconds), serve("io", seconds))


def main(mode, seconds):
    if mode == "threads":
        thread = threading.Thread(target=run, args=("io", seconds))
        thread.start()
        run("mix", seconds)
        thread.join()
    elif mode == "fork":
        child = os.fork()
        run("mix" if child else "io", seconds)
        if child:
            os.wait()
    elif mode == "asyncio":
        asyncio.run(serve_both(seconds))
    else:
        run(mode, seconds)


main(sys.argv[1], float(sys.argv[2]))
