"""Runs many seeds, and prints those that fail."""

import argparse
import logging
import sys
import traceback
from collections import Counter

from tests.simulation.disk import SYNC_SITES
from tests.simulation.queues import FEATURED
from tests.simulation.world import World


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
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
    reached, failures = Counter(), 0
    for seed in range(options.first, options.first + options.seeds):
        world = World(seed, options.omit_sync, print if options.trace else None, featured)
        try:
            world.run()
        except Exception as error:
            failures += 1
            print(f"seed {seed} failed: {error!r}", flush=True)
            if options.seeds == 1:
                traceback.print_exc()
        reached.update((+world.reached).keys())
    print("Seeds that reached:", ", ".join(f"{path} {n}" for path, n in sorted(reached.items())))
    print(f"{failures} of {options.seeds} seeds failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
