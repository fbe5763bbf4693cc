"""Put a real cluster through random faults: python -m tests.cluster.faults [options] [KIND...]

A seed repeats the faults, but not the timing of real processes. After a failure, the logs and the
data directories are kept.
"""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from leveret.server.build import version_line
from tests.cluster.faults.kinds import KINDS, NEEDS
from tests.cluster.faults.rig import SETUPS
from tests.cluster.faults.run import run, schedule


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.faults", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(KINDS)}")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--lease", type=int, default=2, help="in seconds; a broker's default is 10")
    parser.add_argument(
        "--setup",
        choices=SETUPS,
        default="proxies",
        help="proxies: an etcd of its own, and partitions in proxies; builtin: the built-in etcd,"
        " and no partitions; namespaces: the built-in etcd in network namespaces, as root",
    )
    options = parser.parse_args()
    features = {None, *SETUPS[options.setup][1]}
    possible = [name for name in KINDS if NEEDS.get(name) in features]
    if unknown := set(options.kinds) - set(possible):
        parser.error(f"no such kind in this setup: {', '.join(unknown)}")
    names = schedule(options.seed, options.faults, options.kinds or possible)
    folder, began = Path(tempfile.mkdtemp(prefix="leveret-faults-")), time.monotonic()
    print(f"{version_line()}, seed {options.seed}, lease {options.lease} s, in {folder}")

    def report(text, end="\n"):
        print(text if end else f"{time.strftime('%H:%M:%S')}{text}", end=end, file=out, flush=True)

    out = sys.stdout
    with redirect_stdout(None):  # A cluster prints all its logs when it fails.
        history, outages = run(folder, options.seed, names, options.lease, report, options.setup)
    shutil.rmtree(folder)
    print(f"\n{'Seconds until confirms resumed':32} {'faults':>6} {'median':>7} {'worst':>7}")
    for name in [name for name in KINDS if name in outages]:
        times = outages[name]
        print(f"{name:32} {len(times):6} {statistics.median(times):7.2f} {max(times):7.2f}")
    print(
        f"\nPassed {len(names)} faults in {time.monotonic() - began:.0f} s."
        f" Of {len(history.sent):,} messages, {len(history.confirmed):,} were confirmed and"
        f" {len(history.nacked):,} nacked.\n{history.repeats:,} deliveries were repeats."
        " None was lost, invented or out of order, and the replicas were equal."
    )


if __name__ == "__main__":
    main()
