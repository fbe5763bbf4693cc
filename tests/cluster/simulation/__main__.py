"""Run a range of seeds and print those that fail, or print the trace of one seed."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.cluster.simulation.faults import FAULTS
from tests.cluster.simulation.feature import all_features
from tests.cluster.simulation.mutations import MUTATIONS
from tests.cluster.simulation.run import Focus, simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--seed", type=int, help="run only this seed, and print its trace")
    parser.add_argument("--features", nargs="*", choices=all_features(), help="use exactly these")
    parser.add_argument("--faults", nargs="*", choices=FAULTS, help="inject exactly these")
    parser.add_argument("--lease", type=int, help="use this cluster_lease_seconds, not 2 or 3")
    parser.add_argument("--mutation", choices=MUTATIONS, help="print a trace that catches it")
    options = parser.parse_args()
    focus = Focus(options.features, options.faults, lease=options.lease)
    if options.mutation:
        mutation = MUTATIONS[options.mutation]
        options.seed, focus = mutation.find_seed(), mutation.focus
        if options.seed is None:
            return "No seed catches that mutation. A compiled build ignores it."
    if options.seed is None:
        return _run_range(range(options.first, options.first + options.seeds), focus, options.jobs)
    failure = simulate(options.seed, focus, print).failure
    print(f"seed {options.seed}: {failure or 'every promise was kept'}")
    return 1 if failure else 0


def _run_range(seeds, focus, jobs):
    failures, cpu_seconds, totals, seeds_with = 0, 0.0, Counter(), Counter()
    with ProcessPoolExecutor(jobs) as pool:
        results = pool.map(partial(_run_seed, focus), seeds, chunksize=5)
        for seed, failure, reached, seconds in results:
            if failure:
                failures += 1
                print(f"seed {seed}: {failure}", flush=True)
            totals.update(reached)
            seeds_with.update(reached.keys())
            cpu_seconds += seconds
    print(f"\n{'Exercised':<40}{'times':>10}{'seeds':>8}")
    for name in sorted(totals):
        print(f"{name:<40}{totals[name]:>10}{seeds_with[name]:>8}")
    print(f"\nA seed took {cpu_seconds / len(seeds):.3f} s of CPU.")
    print(f"{failures} of {len(seeds)} seeds failed.")
    return 1 if failures else 0


def _run_seed(focus, seed):
    began = time.process_time()
    result = simulate(seed, focus)
    return seed, result.failure, result.reached, time.process_time() - began


if __name__ == "__main__":
    sys.exit(main())
