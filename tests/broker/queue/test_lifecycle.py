"""The table of a queue's states keeps the promises that a cluster's deletions rely on."""

import pytest

from leveret.broker.queue.lifecycle import (
    TRANSITIONS,
    QueueEvent,
    QueueState,
    is_draining_to_delete,
    next_state,
    refuses_messages,
)


def test_every_event_has_a_row_and_every_state_can_be_reached():
    assert set(TRANSITIONS) == set(QueueEvent)
    reached = {QueueState.NEW}
    for _ in QueueState:
        reached |= {next_state(state, event) for state in reached for event in QueueEvent}
    assert reached == set(QueueState)


@pytest.mark.parametrize("event", QueueEvent)
def test_a_deleted_queue_stays_deleted_and_a_lost_one_stays_down(event):
    assert next_state(QueueState.DELETED, event) is QueueState.DELETED
    if event is not QueueEvent.DELETE:
        assert next_state(QueueState.DOWN, event) is QueueState.DOWN


@pytest.mark.parametrize("event", QueueEvent)
def test_a_sealed_queue_takes_no_message_until_it_is_unsealed(event):
    may_take_messages = event in (QueueEvent.UNSEAL, QueueEvent.DELETE)
    for state in filter(refuses_messages, QueueState):
        assert may_take_messages or refuses_messages(next_state(state, event))


@pytest.mark.parametrize("state", QueueState)
def test_a_failed_deletion_ends_the_draining(state):
    assert not is_draining_to_delete(next_state(state, QueueEvent.ABORT_DELETE))
