"""A short run with delays, retries, keys and groups, and proof that it notices a broken rule."""

from functools import cache

import pytest

from tests.storage.simulation.errors import BrokenPromiseError
from tests.storage.simulation.paths import FEATURE_PATHS
from tests.storage.simulation.queues import FEATURED, KINDS
from tests.storage.simulation.sabotage import SABOTAGE
from tests.storage.simulation.world import World

SEEDS = range(2 * len(FEATURED))


@cache
def outcome(seed):
    """Run a seed. Each kind of queue comes up alone, and then with others at random."""
    featured = FEATURED[seed : seed + 1] or FEATURED
    return +World(seed, featured=featured).run().reached


def failure_message(seed, queue, sabotage):
    try:
        World(seed, featured=[KINDS[queue]], sabotage=sabotage).run()
    except BrokenPromiseError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("seed", SEEDS)
def test_promises_hold(seed):
    outcome(seed)


def test_the_seeds_reach_every_path():
    assert not set(FEATURE_PATHS) - {path for seed in SEEDS for path in outcome(seed)}


def test_a_seed_replays_exactly():
    first, second = [], []
    for lines in (first, second):
        World(0, log=lines.append, featured=[KINDS["everything"]]).run()
    assert first == second


@pytest.mark.parametrize(("sabotage", "queue", "expected"), SABOTAGE)
def test_a_broken_rule_is_caught(sabotage, queue, expected):
    seed = next(
        (seed for seed in range(200) if expected in failure_message(seed, queue, sabotage)), None
    )
    assert seed is not None
    assert not failure_message(seed, queue, None)
