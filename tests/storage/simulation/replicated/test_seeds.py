"""A short run of the simulation of replicas."""

from functools import cache

import pytest

from tests.storage.simulation.replicated.world import World

SEEDS = range(30)
PATHS = {
    "body files",
    "checkpoints",
    "compaction",
    "crashes",
    "deferred chunks",
    "demoted with messages taken",
    "diverged",
    "lost changes",
    "chunks",
    "reconciled",
    "too far behind",
}


@cache
def reached(seed):
    return World(seed).run().reached


@pytest.mark.parametrize("seed", SEEDS)
def test_replicas_keep_their_promises(seed):
    assert reached(seed)["reconciled"]


def test_the_seeds_reach_every_path():
    assert {path for seed in SEEDS for path in +reached(seed)} == PATHS
