"""Runs many seeds, and prints those that fail."""

import argparse
import logging
import sys

from tests.storage.simulation.disk import SYNC_SITES
from tests.storage.simulation.queues import FEATURED
from tests.storage.simulation.world import World
from tests.support.seeds import run_seeds


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.storage.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    parser.add_argument("--omit-sync", choices=SYNC_SITES, help="make this sync do nothing")
    parser.add_argument("--trace", action="store_true", help="print disk operations and faults")
    parser.add_argument(
        "--features", action="store_true", help="with delays, retries, de-duplication and groups"
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    featured = FEATURED if options.features else ()
    trace = print if options.trace else None
    return run_seeds(
        options.first,
        options.seeds,
        lambda seed: World(seed, options.omit_sync, trace, featured),
        World.run,
    )


if __name__ == "__main__":
    sys.exit(main())
