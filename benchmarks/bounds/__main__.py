"""Measure the broker's stated bounds: python -m benchmarks.bounds [SCENARIO...]

It needs Linux, the compiled build, 10 GB of disk under $TMPDIR, and a machine that is otherwise
idle. It exits 1 if a reading is not under its bound.
"""

import sys

from benchmarks.bounds import features, footprints, stalls, streams
from benchmarks.gauges import report

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in footprints.SCENARIOS + stalls.SCENARIOS + features.SCENARIOS + streams.SCENARIOS
}


if __name__ == "__main__":
    report(SCENARIOS, sys.argv[1:])
