"""Ten times the work runs about ten times as many lines."""

from random import Random

import pytest
from pika import spec

from leveret.broker.access.passwords import SHA256
from leveret.broker.records import ParameterRecord, PermissionRecord, UserRecord, VhostRecord
from leveret.plugins.consistent_hash.matcher import ConsistentHashMatcher
from tests.broker.queue.model.client import message_frames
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


def expire_one_by_one(count):
    with CountingNode() as node:
        node.declare("q")
        waits_ms = Random(0).sample(range(10, 10 * count + 1, 10), count)
        node.send([message_frames(1, "q", b"", expiration=str(each)) for each in waits_ms])
        lines = count_lines(lambda: node.host.advance(5 * count + 5))
        assert node.ready("q") == count // 2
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


def roll_back_acks(count):
    with CountingNode() as node:
        node.declare("q")
        node.send([message_frames(1, "q", b"")] * count)
        node.cast([spec.Basic.Consume(queue="q"), spec.Tx.Select()])
        pairs = [(spec.Basic.Ack(tag), spec.Tx.Rollback()) for tag in range(1, count + 1)]
        lines = count_lines(lambda: node.cast([method for pair in pairs for method in pair]))
        assert node.broker.vhosts["/"].queues["q"].unacked == count
        node.cast([spec.Basic.Ack(count, multiple=True), spec.Tx.Commit()])
        assert node.broker.vhosts["/"].queues["q"].unacked == 0
        return lines


def delete_tenants(count):
    with CountingNode() as node:
        broker, names = node.broker, [f"t{number}" for number in range(count)]
        for name in names:
            broker.put_definition(VhostRecord(0, name))
            broker.put_definition(UserRecord(0, name, "", SHA256, ()))
            broker.put_definition(PermissionRecord(0, name, name, "", "", ""))
            broker.put_definition(ParameterRecord(0, name, "note", "n", b"1"))
            broker.plugin_state.put(name, "plugin", b"key", b"value")

        def delete():
            for name in names:
                broker.delete_definition(broker.vhosts[name].record)
            node.host.settle()

        lines = count_lines(delete)
        assert not any(broker.users.by_name[name].permissions for name in names)
        assert not broker.parameters.by_key
        assert broker.plugin_state.is_empty()
        return lines


@pytest.mark.parametrize(
    ("scenario", "size"),
    [(expire_at_once, 6000), (expire_one_by_one, 200), (roll_back_acks, 50), (delete_tenants, 40)],
)
def test_the_cost_of_each_does_not_grow_with_their_number(scenario, size):
    assert growth(scenario, size) < GROWTH_MAX


def test_removing_a_binding_of_a_consistent_hash_exchange_visits_no_ring():
    (lines,) = run_interpreted(delete_hash_exchange, 500)
    assert lines / 500 < 256
