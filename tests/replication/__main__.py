"""Runs many seeds, and prints those that fail."""

import argparse
import sys
import traceback
from collections import Counter

from tests.replication.broken import BUILDS
from tests.replication.chaos import Chaos


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.replication", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    parser.add_argument("--broken", choices=BUILDS, help="break this rule")
    parser.add_argument("--trace", action="store_true", help="print messages, swaps and faults")
    options = parser.parse_args()
    reached, failures = Counter(), 0
    for seed in range(options.first, options.first + options.seeds):
        chaos = Chaos(seed, BUILDS.get(options.broken), print if options.trace else None)
        try:
            chaos.play()
        except Exception as error:
            failures += 1
            print(f"seed {seed} failed: {error!r}", flush=True)
            if options.seeds == 1:
                traceback.print_exc()
        reached.update(chaos.reached.keys())
    print("Seeds that reached:", ", ".join(f"{path} {n}" for path, n in sorted(reached.items())))
    print(f"{failures} of {options.seeds} seeds failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
