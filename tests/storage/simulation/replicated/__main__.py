"""Runs many seeds, and prints those that fail."""

import argparse
import logging
import sys
import traceback
from collections import Counter

from tests.storage.simulation.replicated.world import World


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    reached, failures = Counter(), 0
    for seed in range(options.first, options.first + options.seeds):
        world = World(seed)
        try:
            world.run()
        except Exception as error:
            failures += 1
            print(f"seed {seed} ({world.kind.name}) failed: {error!r:.300}", flush=True)
            if options.seeds == 1:
                traceback.print_exc()
        reached += world.reached
    print("Reached:", ", ".join(f"{path} {n}" for path, n in sorted(reached.items())))
    print(f"{failures} of {options.seeds} seeds failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
