"""A fixed range of seeds keeps every promise, and a seed replays exactly."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.cluster.simulation.faults import FAULTS
from tests.cluster.simulation.feature import all_features
from tests.cluster.simulation.run import Focus, simulate

pytestmark = pytest.mark.leveret_only

SEEDS_PER_TEST = 75
ROOT = Path(__file__).parents[3]
PRINT_FINGERPRINTS = """
from tests.cluster.simulation.run import simulate
print([simulate(seed).fingerprint for seed in range(25)])
"""


@pytest.mark.parametrize("first", range(0, 8 * SEEDS_PER_TEST, SEEDS_PER_TEST))
def test_seeds_keep_every_promise(first):
    results = {seed: simulate(seed) for seed in range(first, first + SEEDS_PER_TEST)}

    assert {seed: result.failure for seed, result in results.items() if result.failure} == {}
    reached = sum((result.reached for result in results.values()), Counter())
    for event in ("confirms", "nacks", "redeliveries", "transactions", "gets", "leader changes"):
        assert reached[event] > 0


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_with_every_feature_on(fault):
    result = simulate(0, Focus(tuple(all_features()), (fault,)))

    assert result.failure == ""
    assert result.reached[f"fault: {fault}"] > 0


def test_a_trace_changes_nothing_in_a_run():
    for seed in range(5):
        lines = []
        assert simulate(seed, print_trace=lines.append) == simulate(seed)
        assert any("is confirmed" in line for line in lines)


def test_seeds_replay_exactly_in_other_processes():
    here = str([simulate(seed).fingerprint for seed in reversed(range(25))][::-1])

    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", PRINT_FINGERPRINTS]
        there = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
        assert there.strip() == here
