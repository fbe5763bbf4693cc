"""Runs many seeds, and prints those that fail."""

import argparse
import sys

from tests.cluster.replication.protocol.broken import BUILDS, RECOVERY_BUILDS
from tests.cluster.replication.protocol.chaos import Chaos
from tests.cluster.replication.protocol.restores import Restores
from tests.support.seeds import run_seeds


def main():
    builds = BUILDS | RECOVERY_BUILDS
    parser = argparse.ArgumentParser(
        prog="python -m tests.cluster.replication.protocol", description=__doc__
    )
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    parser.add_argument("--restores", action="store_true", help="also restore etcd")
    parser.add_argument("--broken", choices=builds, help="break this rule")
    parser.add_argument("--trace", action="store_true", help="print messages, swaps and faults")
    options = parser.parse_args()
    broken, trace = builds.get(options.broken), print if options.trace else None
    kind = Restores if options.restores else Chaos
    return run_seeds(
        options.first, options.seeds, lambda seed: kind(seed, broken, trace), Chaos.play
    )


if __name__ == "__main__":
    sys.exit(main())
