"""A short run of the simulation of copies."""

from functools import cache

import pytest

from tests.storage.simulation.replicated.world import World

SEEDS = range(30)
PATHS = {
    "body files",
    "checkpoints",
    "compaction",
    "crashes",
    "deferred parts",
    "demoted with messages taken",
    "diverged",
    "lost changes",
    "parts",
    "reconciled",
    "too far behind",
}


@cache
def reached(seed):
    return World(seed).run().reached


@pytest.mark.parametrize("seed", SEEDS)
def test_copies_keep_their_promises(seed):
    assert reached(seed)["reconciled"]


def test_the_seeds_reach_every_path():
    assert {path for seed in SEEDS for path in +reached(seed)} == PATHS
