"""A handle names one message in one place."""

import re
from typing import NamedTuple
from zlib import crc32

from leveret.broker.errors import precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message

# The parts of a queue that are no subqueues. No subqueue has these keys.
STREAM_PART = 1 << 60
HISTORY_PART = STREAM_PART + 1

_CHECKED_BODY_BYTES = 4096
_HANDLE = re.compile("-".join(["([0-7]?[0-9a-f]{1,15})"] * 4))


class Handle(NamedTuple):
    """Where a message is. It holds while the message stays there, over restarts and failovers.

    A position can be used again after a crash, so the checksum must agree too.
    """

    queue_id: int
    part: int  # A subqueue's key, STREAM_PART or HISTORY_PART.
    position: int
    checksum: int

    def __str__(self) -> str:
        return "-".join(f"{number:x}" for number in self)


def handle_of(queue: Queue, part: int, position: int, message: Message) -> Handle:
    seed = message.size()
    if part < STREAM_PART and not queue.persists(message):
        seed += queue.vhost.context.started_ms  # After a restart, an equal one may have its place.
    fields = crc32(message.properties, crc32(message.address, seed & 0xFFFF_FFFF))
    return Handle(queue.id, part, position, crc32(message.body[:_CHECKED_BODY_BYTES], fields))


def parse_handle(text: object) -> Handle:
    match = _HANDLE.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise precondition_failed(f"{str(text)[:80]!r} is not a handle that a search has given")
    return Handle(*[int(number, 16) for number in match.groups()])
