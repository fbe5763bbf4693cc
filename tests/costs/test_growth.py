"""Ten times the work runs about ten times as many lines."""

import pytest
from pika import spec

from leveret.consistent_hash.matcher import ConsistentHashMatcher
from tests.broker.model.client import message_frames
from tests.costs.node import CountingNode
from tests.support.steps import count_lines, growth, run_interpreted

pytestmark = pytest.mark.leveret_only

GROWTH_MAX = 1.5


def expire_at_once(count):
    with CountingNode() as node:
        node.declare("q", message_ttl=1000)
        node.send([message_frames(1, "q", b"")] * count)
        node.host.jump(2000)
        lines = count_lines(node.host.settle)
        assert node.ready("q") == 0
        return lines


def hash_exchange(node, weights):
    """Binds a queue for each weight, and routes enough keys to use every ring."""
    node.broker.exchange_types["x-consistent-hash"] = ConsistentHashMatcher
    node.client.call(1, spec.Exchange.Declare(exchange="hash", type="x-consistent-hash"))
    for number, weight in enumerate(weights):
        node.declare(f"q{number}")
        node.client.call(1, spec.Queue.Bind(0, f"q{number}", "hash", str(weight)))
    node.send([message_frames(1, str(key), b"", exchange="hash") for key in range(500)])


def delete_hash_exchange(count):
    with CountingNode() as node:
        hash_exchange(node, range(1, count + 1))
        return count_lines(lambda: node.client.call(1, spec.Exchange.Delete(exchange="hash")))


@pytest.mark.parametrize(("scenario", "size"), [(expire_at_once, 6000)])
def test_the_cost_of_each_does_not_grow_with_their_number(scenario, size):
    assert growth(scenario, size) < GROWTH_MAX


def test_removing_a_binding_of_a_consistent_hash_exchange_visits_no_ring():
    (lines,) = run_interpreted(delete_hash_exchange, 500)
    assert lines / 500 < 256
