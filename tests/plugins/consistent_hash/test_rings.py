"""The hash rings share keys by weight, and move few of them when names change."""

from collections import Counter
from hashlib import sha256
from random import Random

import pytest

from leveret.plugins.consistent_hash.rings import HashRings

pytestmark = pytest.mark.leveret_only

KEYS = [b"order-%d" % number for number in range(20_000)]


def rings_of(weights):
    rings = HashRings()
    for name, weight in weights.items():
        rings.add(name, weight)
    return rings


def named(weights):
    return {b"queue q%d" % number: weight for number, weight in enumerate(weights)}


def owners(rings, count=2000):
    return [rings.owner(key) for key in KEYS[:count]]


@pytest.mark.parametrize(
    "weights", [[1, 1], [1] * 8, [1, 2, 3, 4], [10, 100], [10**9, 3 * 10**9], [10**250] * 3]
)
def test_shares_follow_weights(weights):
    counts = Counter(owners(rings_of(named(weights)), len(KEYS)))
    for name, weight in named(weights).items():
        assert counts[name] / len(KEYS) == pytest.approx(weight / sum(weights), rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_keys_move_only_to_a_name_that_comes_and_history_leaves_no_trace(seed):
    random = Random(seed)
    weights = named(random.choice([1, 2, 15, 16, 40, 600]) for _ in range(random.randint(1, 30)))
    rings = rings_of(weights)
    before = owners(rings)
    rings.add(b"new", random.choice([15, 100, 700]))
    assert {new for old, new in zip(before, owners(rings), strict=True) if new != old} == {b"new"}
    rings.remove(b"new")
    assert owners(rings) == before
    shuffled = dict(random.sample(sorted(weights.items()), len(weights)))
    assert owners(rings_of(shuffled)) == before


@pytest.mark.parametrize("seed", range(3))
def test_names_may_come_and_go_while_only_some_rings_are_in_use(seed):
    random, rings = Random(seed), HashRings()
    for _ in range(600):
        name = b"queue q%d" % random.randrange(60)
        if name in rings.weights:
            rings.remove(name)
        else:
            rings.add(name, random.choice([1, 2, 40]))
        if rings.weights and random.random() < 0.3:
            assert rings.owner(random.choice(KEYS)) in rings.weights
    assert owners(rings) == owners(rings_of(rings.weights))


def test_a_ring_is_built_once_when_a_key_first_comes_to_it():
    rings = rings_of(named([1] * 10_000))
    rings.owner(b"key")
    assert rings.points_inserted == 4 * 10_000
    rings.owner(b"key")
    assert rings.points_inserted == 0


def test_a_search_among_many_names_of_any_weight_takes_few_steps():
    rings, steps = rings_of(named([1] * 1000 + [15, 10**6])), 0
    for key in KEYS[:1000]:
        rings.owner(key)
        steps += rings.steps
    assert steps / 1000 < 40


def test_the_mapping_is_the_one_that_was_released():
    mapping = b"".join(owners(rings_of(named([1, 1, 2, 50]))))
    assert sha256(mapping).hexdigest()[:16] == "7833683b826c729e"
