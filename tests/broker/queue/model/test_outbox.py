"""What becomes of the messages in the outbox of a queue that has no dead-letter exchange."""

from leveret.broker.queue.parking import PARKED_QUEUE, PARKED_REASON
from leveret.broker.records import PolicyRecord
from leveret.message.headers import DELIVERY_LIMIT, make_dead_letter
from leveret.message.message import Message, make_address
from leveret.message.properties import NO_PROPERTIES, Properties
from leveret.message.table import value_in
from leveret.runtime.scheduler import NEVER
from leveret.storage.subqueue_keys import OUTBOX_SUBQUEUE
from tests.broker.queue.model.test_features import declare, drain, is_accepted


def parked_reason(node):
    entry = node.broker.vhosts["/"].queues[PARKED_QUEUE].backend.take()
    return value_in(Properties(entry.message.properties).headers(), PARKED_REASON)


def test_a_message_that_release_0_1_held_for_parking_is_parked_and_not_routed_again(node):
    declare(node, {}, "source")
    declare(node, {}, "other")
    message = Message(make_address("", "other"), NO_PROPERTIES, b"poison")
    held = make_dead_letter(message, "source", DELIVERY_LIMIT, "", None, 0)
    backlog = node.broker.vhosts["/"].queues["source"].backlog
    backlog.subqueue(OUTBOX_SUBQUEUE).push(held, NEVER, durable=True, deliveries=0)
    node.restart()
    assert drain(declare(node, {}, "other"), "other") == []
    assert parked_reason(node) == DELIVERY_LIMIT


def test_a_dead_letter_whose_policy_is_deleted_is_parked_for_its_own_reason(node):
    definition = {"dead-letter-exchange": "missing", "dead-letter-strategy": "at-least-once"}
    policy = PolicyRecord(0, "/", "policy", False, "^source$", "queues", 0, definition)
    node.broker.put_definition(policy)
    assert is_accepted(declare(node, {"x-message-ttl": 0}, "source"), "held", None, "source")
    assert node.broker.vhosts["/"].queues["source"].outgoing_count() == 1
    node.broker.delete_definition(policy)
    node.host.settle()
    assert parked_reason(node) == "exchange_missing"
