"""Exempts a queue's oldest messages from expiry, once a protocol has begun to deliver them.

The exemption is a position in the queue's main subqueue. It is stored in the broker's state, so it
holds from the moment that the queue is recovered, whether or not the protocol has started.
"""

from typing import Final

from mypy_extensions import i64

from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.queue import Queue
from leveret.message.table import to_bytes

_OWNER: Final = "queue.expires_from"


def exempt_through(queue: Queue, position: i64, is_kept: bool) -> bool:
    """Let no message up to that position expire. Returns whether that was journaled.

    It is journaled only if the message `is_kept` on disk, since after a restart the position of a
    transient one may be another's.
    """
    if position < queue.main_subqueue.expires_from:
        return False
    queue.main_subqueue.expires_from = position + 1
    if is_kept:
        _store(queue)
    return is_kept


def restore_exemption(queue: Queue) -> None:
    record = queue.vhost.broker.plugin_state.records_of(queue.vhost.name, _OWNER).get(
        to_bytes(queue.name)
    )
    if record is not None and record.value[:8] == _encode(queue.id):
        position = int.from_bytes(record.value[8:], "big")
        queue.main_subqueue.expires_from = min(position, int(queue.main_subqueue.next_position))


def forget_exemption(vhost: VirtualHost, queue_name: str) -> None:
    vhost.broker.plugin_state.delete(vhost.name, _OWNER, to_bytes(queue_name))


def _store(queue: Queue) -> None:
    value = _encode(queue.id) + _encode(queue.main_subqueue.expires_from)
    queue.vhost.broker.plugin_state.put(queue.vhost.name, _OWNER, to_bytes(queue.name), value)


def _encode(number: i64) -> bytes:
    return int(number).to_bytes(8, "big")
