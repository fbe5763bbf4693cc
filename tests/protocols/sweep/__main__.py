"""Runs the sweep, and goes on with a new broker after a batch that fails."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.protocols.sweep.running import Sweep, batches, new_broker


def play_until_failure(broker, unplayed):
    """Take batches from the list and play them. Return whether one has failed."""
    while unplayed:
        number, (play, cases) = unplayed.pop(0)
        try:
            with Sweep(broker) as sweep:
                play(sweep, cases)
            assert "Traceback" not in broker.log()
        except Exception as error:
            broker.wait_for_exit(10)
            fault = broker.log().partition("Traceback")[2][:20_000]
            print(f"Batch {number} failed in {play.__name__}: {error!r}{fault}", flush=True)
            return True
    return False


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.protocols.sweep")
    parser.add_argument("--share", type=float, default=1, help="of all cases, from 0 to 1")
    parser.add_argument("--seed", type=int, default=0, help="chooses that share")
    parser.add_argument("--first", type=int, default=0, help="the batch to begin with")
    parser.add_argument("--end", type=int, help="the batch to stop before")
    options = parser.parse_args()
    unplayed = list(enumerate(batches(options.seed, options.share)))[options.first : options.end]
    count, failures = len(unplayed), 0
    while unplayed:
        with tempfile.TemporaryDirectory() as folder:
            broker = new_broker(Path(folder, "data")).start()
            try:
                failures += play_until_failure(broker, unplayed)
            finally:
                broker.kill()
    print(f"{failures} of {count} batches failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
