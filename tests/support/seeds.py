"""The loop of a simulation's command."""

import traceback
from collections import Counter


def run_seeds(first, count, make, play):
    """`make` gives a seed's world, and `play` runs it. Returns the exit status."""
    reached, failures = Counter(), 0
    for seed in range(first, first + count):
        world = make(seed)
        try:
            play(world)
        except Exception as error:
            failures += 1
            print(f"seed {seed} failed: {error!r}", flush=True)
            if count == 1:
                traceback.print_exc()
        reached.update((+world.reached).keys())
    print("Seeds that reached:", ", ".join(f"{path} {n}" for path, n in sorted(reached.items())))
    print(f"{failures} of {count} seeds failed.")
    return 1 if failures else 0
