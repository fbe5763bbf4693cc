"""A short run of the simulation, and proof that it would notice a missing sync."""

from functools import cache

import pytest

from tests.storage.simulation.disk import SYNC_SITES
from tests.storage.simulation.errors import BrokenPromiseError
from tests.storage.simulation.paths import PATHS
from tests.storage.simulation.world import World

SEEDS = range(80)


@cache
def outcome(seed):
    world = World(seed).run()
    return world.reached, world.disk.syncs


def breaks_a_promise(seed, omitted_sync):
    try:
        World(seed, omitted_sync).run()
    except BrokenPromiseError:
        return True
    return False


@pytest.mark.parametrize("seed", SEEDS)
def test_promises_hold(seed):
    outcome(seed)


def test_the_seeds_reach_every_path():
    reached = {path for seed in SEEDS for path in outcome(seed)[0]}
    assert not set(PATHS) - reached


def test_every_sync_is_made_and_listed():
    assert {site for seed in SEEDS for site in outcome(seed)[1]} == set(SYNC_SITES)


def test_a_seed_replays_exactly():
    first, second = [], []
    World(0, log=first.append).run()
    World(0, log=second.append).run()
    assert first == second


@pytest.mark.parametrize("site", SYNC_SITES)
def test_a_missing_sync_is_caught(site):
    seed = next((seed for seed in range(500) if breaks_a_promise(seed, site)), None)
    assert seed is not None
    outcome(seed)  # With the sync, the same seed passes.
