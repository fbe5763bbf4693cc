"""How connections, channels and queues end."""

import gc

import pytest
from pika import spec

from tests.broker.queue.model.client import Client, message_frames
from tests.support.wire import method_frame

EVERY_FEATURE = {
    "x-message-ttl": 60_000,
    "x-expires": 60_000,
    "x-max-length": 40,
    "x-max-priority": 3,
    "x-dead-letter-exchange": "",
    "x-dead-letter-routing-key": "nowhere",
    "x-dead-letter-strategy": "at-least-once",
    "x-consumer-timeout": 60_000,
}


def come_and_go(node):
    client = Client(node, (1, 2))
    client.call(1, spec.Confirm.Select())
    client.call(2, spec.Tx.Select())
    client.call(1, spec.Exchange.Declare(0, "x", "topic", auto_delete=True))
    client.call(1, spec.Queue.Declare(0, "q", durable=True, arguments=EVERY_FEATURE))
    client.call(1, spec.Queue.Declare(0, "own", exclusive=True))
    for queue in ("q", "own"):
        client.call(1, spec.Queue.Bind(0, queue, "x", "a.#"))
    for number in range(50):
        client.send(message_frames(1, "q", bytes(100), delivery_mode=2, priority=number % 3))
    client.send(message_frames(2, "q", b"never committed"))
    client.call(1, spec.Basic.Consume(0, "q"))
    client.get(2, "q", auto_ack=False)
    client.hang_up()
    last = Client(node)
    last.call(1, spec.Queue.Delete(0, "q"))
    last.hang_up()
    node.host.advance(5000)


def come_and_go_with_keys_and_waits(node):
    """Delete a queue and an exchange with retries, delays, groups and keys, some on disk."""
    client = Client(node)
    arguments = EVERY_FEATURE | {
        "x-delayed-retry-min": 100,
        "x-message-groups": True,
        "x-message-deduplication": True,
        "x-cache-ttl": 60_000,
    }
    client.call(1, spec.Queue.Declare(0, "q", durable=True, arguments=arguments))
    delayed = {"x-delayed-type": "fanout"}
    client.call(
        1, spec.Exchange.Declare(0, "x", "x-delayed-message", False, True, arguments=delayed)
    )
    client.call(1, spec.Queue.Bind(0, "q", "x"))
    for number in range(45):
        headers = {"x-group-id": number % 7, "x-deduplication-header": number}
        headers[("other", "x-deliver-after", "x-delay")[number % 3]] = 30 * number
        client.send(message_frames(1, "q", bytes(100), "x", delivery_mode=2, headers=headers))
    for wait_ms in (101, 0):
        client.cast(1, spec.Basic.Nack(client.get(1, "q", auto_ack=False).method.delivery_tag))
        node.host.advance(wait_ms)
    client.get(1, "q", auto_ack=False)
    assert node.broker.group_index_budget.used
    assert node.broker.deduplication_budget.used
    client.call(1, spec.Exchange.Delete(0, "x"))
    client.call(1, spec.Queue.Delete(0, "q"))
    client.hang_up()
    node.host.advance(5000)


def test_deleted_queues_and_exchanges_give_back_their_budgets(node):
    come_and_go_with_keys_and_waits(node)
    broker, store = node.broker, node.broker.store
    budgets = (
        broker.group_index_budget,
        broker.deduplication_budget,
        broker.unacked_budget,
        store.memory,
    )
    assert [budget.used for budget in budgets] == [0] * len(budgets)
    assert not store.backlogs
    assert not node.disk.sizes("segments") | node.disk.sizes("bodies")


@pytest.mark.parametrize("live", [come_and_go, come_and_go_with_keys_and_waits])
def test_what_ends_is_freed_without_the_cycle_collector(node, live):
    """The server freezes long-lived objects, so a cycle among them would be a leak."""
    gc.collect()
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        live(node)
        gc.collect()
        kinds = {type(found) for found in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert {kind.__name__ for kind in kinds if kind.__module__.startswith("leveret")} == set()


def test_delete_ok_precedes_the_cancel_that_it_causes(node):
    client = Client(node, properties={"capabilities": {"consumer_cancel_notify": True}})
    client.call(1, spec.Queue.Declare(0, "q", durable=True))
    client.call(1, spec.Basic.Consume(0, "q"))
    answers = client.send(method_frame(1, spec.Queue.Delete(0, "q")))
    assert [type(answer) for answer in answers] == [spec.Queue.DeleteOk, spec.Basic.Cancel]


def test_the_client_has_time_to_close_its_socket_first(node):
    client = Client(node)
    (answer,) = client.send(method_frame(0, spec.Connection.Close(200, "", 0, 0)))
    assert isinstance(answer, spec.Connection.CloseOk)
    node.host.advance(2999)
    assert not client.was_dropped()
    node.host.advance(1)
    assert client.was_dropped()


def test_a_count_behind_a_nack_includes_a_quorum_message_that_is_on_disk(node):
    client = Client(node)
    client.call(1, spec.Queue.Declare(0, "q", durable=True, arguments={"x-queue-type": "quorum"}))
    client.send(message_frames(1, "q", b"only"))
    node.restart()
    client = Client(node)
    tag = client.get(1, "q", auto_ack=False).method.delivery_tag
    (answer,) = client.send(
        method_frame(1, spec.Basic.Nack(tag, requeue=True)),
        method_frame(1, spec.Queue.Declare(0, "q", passive=True)),
    )
    assert answer.message_count == 1
