"""Measure the broker's stated bounds: python -m benchmarks.bounds [SCENARIO...]

It needs Linux, the compiled build, 10 GB of disk under $TMPDIR, and a machine that is otherwise
idle. It exits 1 if a reading is not under its bound.
"""

import sys

from benchmarks.bounds import features, footprints, search, stalls, streams, tenants
from benchmarks.gauges import report

SCENARIOS = {
    scenario.__name__: scenario
    for module in (footprints, stalls, features, tenants, search, streams)
    for scenario in module.SCENARIOS
}


if __name__ == "__main__":
    report(SCENARIOS, sys.argv[1:])
