"""Runs many seeds, and prints those that fail."""

import argparse
import logging
import sys

from tests.storage.simulation.streams.world import World
from tests.support.seeds import run_seeds


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    options = parser.parse_args()
    logging.disable(logging.ERROR)
    return run_seeds(options.first, options.seeds, World, World.run)


if __name__ == "__main__":
    sys.exit(main())
