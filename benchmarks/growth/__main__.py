"""Measure each operation at a size and at ten times that: python -m benchmarks.growth [SCENARIO...]

It exits 1 if the broker's CPU time for any grows faster than n log n, beyond a margin.
"""

import argparse
import math
import sys

from benchmarks.growth import administration, clients, messages, mqtt, storage, topology
from benchmarks.growth.rig import FIXED, SCATTERED, run
from leveret.server.build import version_line

FACTOR = 10
MARGIN = 2  # For the processor's caches, and for paging in order.
SCATTERED_MARGIN = 5  # Up to a block is read for each message, which is a step and no growth.
ATTEMPTS = 2  # Noise only adds time, so the least of them counts.
FLOOR_SECONDS = 0.005  # Less than this says nothing.

SCENARIOS = {
    name: pair
    for module in (topology, clients, messages, administration, mqtt, storage)
    for name, pair in module.SCENARIOS.items()
}


def n_log_n(cost, size):
    return math.log(FACTOR * size) / math.log(size) * (1 if cost.kind == FIXED else FACTOR)


def ratio(small, large):
    return large.seconds / max(small.seconds, FLOOR_SECONDS)


def limit(cost, size):
    return n_log_n(cost, size) * (SCATTERED_MARGIN if cost.kind == SCATTERED else MARGIN)


def is_past(small, large, size):
    return ratio(small, large) > limit(small, size)


def measure(scenario, size, is_clustered):
    """Each operation's cost at both sizes."""
    small, large = {}, {}
    for _ in range(ATTEMPTS):
        for least, count in ((small, size), (large, FACTOR * size)):
            for what, cost in run(scenario, count, is_clustered).items():
                least[what] = min(cost, least.get(what, cost))
        if not any(is_past(small[what], large[what], size) for what in small):
            break
    return {what: (small[what], large[what]) for what in small}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=" ".join(SCENARIOS))
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help="one of those below")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--cluster", action="store_true", help="on three nodes; needs etcd")
    options = parser.parse_args()
    for name in set(options.names) - set(SCENARIOS):
        parser.error(f"there is no scenario {name!r}; --help lists them")
    print(version_line())
    print(f"{'':64}       n   ms at n   at 10 n  ratio  n log n  limit")
    missed = measured = 0
    for name in options.names or SCENARIOS:
        scenario, size = SCENARIOS[name]
        size = max(round(size * options.scale), 10)
        for what, (small, large) in measure(scenario, size, options.cluster).items():
            past = is_past(small, large, size)
            missed, measured = missed + past, measured + 1
            print(
                f"{f'{name}: {what}':64} {size:7} {small.seconds * 1000:9.1f}"
                f" {large.seconds * 1000:9.1f} {ratio(small, large):6.1f}"
                f" {n_log_n(small, size):8.1f} {limit(small, size):6.1f}{' MISSED' * past}",
                flush=True,
            )
    print(f"{missed} of {measured} operations are past their limit.")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
