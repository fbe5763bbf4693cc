"""Measure the broker's stated bounds: python -m benchmarks.bounds [SCENARIO...]

It needs Linux, the compiled build, 10 GB of disk under $TMPDIR, and a machine that is otherwise
idle. It exits 1 if a reading is not under its bound.
"""

import sys

from benchmarks import features, footprints, stalls
from leveret.server.build import version_line

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in footprints.SCENARIOS + stalls.SCENARIOS + features.SCENARIOS
}


def report(scenarios, names):
    if not set(names) <= set(scenarios):
        sys.exit(f"The scenarios are: {' '.join(scenarios)}")
    print(version_line())
    missed = 0
    for name in names or scenarios:
        for what, value, unit, bound in scenarios[name]():
            verdict = "" if bound is None else f"{'under' if value < bound else 'MISSED'} {bound}"
            missed += verdict.startswith("MISSED")
            print(f"{what:80} {value:12,.1f} {unit:6} {verdict}", flush=True)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    report(SCENARIOS, sys.argv[1:])
