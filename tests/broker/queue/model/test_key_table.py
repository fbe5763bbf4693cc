"""The table of de-duplication keys, against a dict."""

from contextlib import closing
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.broker.limits import Budget
from leveret.broker.queue.features.key_table import DURABLE, KeyTable
from tests.broker.queue.model.runs import one_of
from tests.support.manual import ManualNode
from tests.support.strategies import seeded

# Few enough that they repeat, share a half and crowd into one slot.
halves = st.integers(-3, 12).map(lambda half: 2 * half) | one_of(-(2**63), 2**63 - 2)
puts = st.tuples(halves, halves, one_of(0, DURABLE), st.integers(0, 30))


def open_table(node):
    budget = Budget(1 << 30)
    store = node.broker.store
    return KeyTable(
        store.backlog(1, durable=False), node.broker.scheduler, budget, store.new_id()
    ), budget


def sweep(table):
    for index in range(len(table.shards)):
        table.rebuild(index)


def held_claim(table, high, low):
    claim = table.claim_of(high, low)
    return claim if claim and table.holds(claim) else None


@settings(seeded, max_examples=60)
@given(st.lists(puts | puts | st.integers(1, 20) | st.none(), max_size=80))
def test_a_key_is_known_exactly_until_it_expires(steps):
    with closing(ManualNode()) as node:
        (table, budget), expiries = open_table(node), {}
        for step in steps:
            if isinstance(step, tuple):
                high, low, flag, ttl_ms = step
                expiries[high, low] = node.host.now_ms() + ttl_ms
                table.put(high, low | flag, expiries[high, low])
            elif step:
                node.host.advance(step)
            live = {key: at for key, at in expiries.items() if at >= node.host.now_ms()}
            if step is None:
                sweep(table)
                assert table.count == len(live)
            for high, low in expiries:
                assert held_claim(table, high, low ^ DURABLE) == live.get((high, low))
            assert budget.used == table.count == sum(shard.count for shard in table.shards)


def test_a_table_that_splits_into_shards_keeps_every_key_and_frees_the_lapsed(node):
    (table, budget), random = open_table(node), Random(0)
    keys = [(random.getrandbits(64) - 2**63, random.getrandbits(62)) for _ in range(26_000)]
    expiries = [node.host.now_ms() + 10 * (number % 2) for number in range(len(keys))]
    for key, expiry in zip(keys, expiries, strict=True):
        table.put(*key, expiry)
    assert len(table.shards) > 1
    assert [held_claim(table, *key) for key in keys] == expiries
    node.host.advance(1)
    sweep(table)
    assert [key for key in keys if table.claim_of(*key)] == keys[1::2]
    assert budget.used == len(keys) // 2
    table.clear()
    assert budget.used == 0
