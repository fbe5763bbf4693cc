"""Runs a schedule of faults against a cluster under load."""

from collections import defaultdict
from random import Random

from tests.cluster.faults.kinds import KINDS
from tests.cluster.faults.rig import Rig

_FAULTS_PER_COMPARISON = 20


def schedule(seed, count, names):
    """Return `count` kinds of fault, in rounds that each have every kind once."""
    random = Random(seed)
    rounds = [random.sample(names, len(names)) for _ in range(count // len(names) + 1)]
    return [name for names in rounds for name in names][:count]


def run(folder, seed, names, lease, report=print, setup="proxies"):
    """Inject the faults. Return the history, and by kind the seconds until confirms resumed."""
    outages = defaultdict(list)
    with Rig(folder, Random(seed), lease, setup) as rig:
        for number, name in enumerate(names, 1):
            report(f"{number:4} {name:32}", end="")
            rig.outage = 0
            KINDS[name](rig)
            rig.expect_recovery()
            outages[name].append(rig.outage)
            report(f"{rig.outage:5.2f} s")
            if number % _FAULTS_PER_COMPARISON == 0 or number == len(names):
                rig.compare_replicas()
        rig.drain_and_check()
    return rig.history, outages
