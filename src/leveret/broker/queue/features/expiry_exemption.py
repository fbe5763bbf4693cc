"""Exempts a queue's oldest messages from expiry, once a protocol has begun to deliver them.

The exemption is a position in the queue's main subqueue. It is kept in the queue's `StoredState` if
there is one, and otherwise in the plugin state. So it holds from the moment that the queue is
recovered or has a new leader, whether or not the protocol has started.
"""

from typing import Final

from mypy_extensions import i64

from leveret.broker.queue.queue import Queue, VhostView
from leveret.message.table import to_bytes
from leveret.storage.subqueue_keys import MAIN_SUBQUEUE

_STATE_NAMESPACE: Final = "queue.expires_from"
_STORED_STATE_KEY: Final = b"e"


def exempt_through(queue: Queue, position: i64, is_persisted: bool) -> bool:
    """Let no message up to that position expire, and return whether that was journaled.

    It is journaled only if the message `is_persisted`, since after a restart the position of a
    transient message may be another's.
    """
    subqueue = queue.backlog.subqueue(MAIN_SUBQUEUE)
    if position < subqueue.expires_from:
        return False
    subqueue.expires_from = position + 1
    if is_persisted and queue.stored_state is not None:
        queue.stored_state.put(_STORED_STATE_KEY, _encode(subqueue.expires_from))
    elif is_persisted:
        value = _encode(queue.id) + _encode(subqueue.expires_from)
        state = queue.vhost.context.plugin_state
        state.put(queue.vhost.name, _STATE_NAMESPACE, to_bytes(queue.name), value)
    return is_persisted


def restore_exemption(queue: Queue) -> None:
    if queue.stored_state is None:
        position = _in_plugin_state(queue)
    else:
        position = queue.stored_state.values.get(_STORED_STATE_KEY, b"")
    if len(position):
        subqueue = queue.backlog.subqueue(MAIN_SUBQUEUE)
        subqueue.expires_from = min(int.from_bytes(position, "big"), int(subqueue.next_position))


def move_exemption_to_stored_state(queue: Queue) -> None:
    queue.open_stored_state().put(_STORED_STATE_KEY, _in_plugin_state(queue))
    forget_exemption(queue.vhost, queue.name)


def forget_exemption(vhost: VhostView, queue_name: str) -> None:
    vhost.context.plugin_state.delete(vhost.name, _STATE_NAMESPACE, to_bytes(queue_name))


def _in_plugin_state(queue: Queue) -> bytes:
    state = queue.vhost.context.plugin_state
    record = state.records_of(queue.vhost.name, _STATE_NAMESPACE).get(to_bytes(queue.name))
    is_of_this_queue = record is not None and record.value[:8] == _encode(queue.id)
    return record.value[8:] if record is not None and is_of_this_queue else b""


def _encode(number: i64) -> bytes:
    return int(number).to_bytes(8, "big")
