"""The deletion of a virtual host leaves no record behind, whatever its queues were doing."""

import pytest

from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.records import VhostRecord
from leveret.message.message import Message, make_address
from leveret.message.table import encode_table

HOLDING = {
    "x-dead-letter-exchange": "absent",
    "x-dead-letter-strategy": "at-least-once",
    "x-message-ttl": 0,
}


def holding_a_dead_letter(node, durable):
    node.broker.put_definition(VhostRecord(0, "other"))
    vhost = node.broker.vhosts["other"]
    queue = vhost.get_or_create_queue(
        QueueDeclaration("q", durable=durable, arguments=encode_table(HOLDING))
    ).result()
    queue.publish(
        Message(make_address("", "q"), bytes(2), b"held"), PublishOptions(), PublishOutcome()
    )
    node.host.settle()
    assert queue.backend.has_stuck_outgoing()
    return queue


@pytest.mark.parametrize("durable", [True, False])
def test_the_broker_starts_after_a_host_with_held_dead_letters_was_deleted(node, durable):
    deleted = node.broker.delete_definition(holding_a_dead_letter(node, durable).vhost.record)
    node.host.settle()
    assert deleted.done
    assert node.broker.discards.by_cause == {"queue_deleted": 1}
    node.restart()
    assert list(node.broker.vhosts) == ["/"]


def test_a_transient_queue_has_parked_its_dead_letters_when_its_deletion_is_answered(node):
    queue, parked = holding_a_dead_letter(node, durable=False), []
    queue.vhost.delete_queue(queue).then(lambda: parked.append(queue.vhost.parking.parked))
    node.host.settle()
    assert parked == [1]
