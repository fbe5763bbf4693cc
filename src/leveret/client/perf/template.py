"""Encodes a publish once, and cuts it wherever one message differs from the next."""

import re
import struct
from dataclasses import dataclass
from functools import lru_cache

from leveret.broker.named_properties import encode_properties
from leveret.client.perf.publisher import KEY, NUMBER, PRIORITY, QUEUE, Template
from leveret.client.perf.topology import Topology, digits
from leveret.client.perf.tracker import STAMP_BYTES
from leveret.client.perf.workload import Workload, WorkloadError
from leveret.protocols.amqp091.content import body_frames
from leveret.protocols.amqp091.frames import (
    BASIC_CLASS,
    FRAME_END,
    HEADER,
    OVERHEAD_BYTES,
    PREFIX_BYTES,
)
from leveret.protocols.amqp091.methods import Method

# Each placeholder is as long as the digits that replace it. Its NUL cannot occur in an option.
PLACEHOLDERS = {QUEUE: "{queue}\0", KEY: "{key}\0\0\0", NUMBER: "{number}\0\0\0\0"}
_PUBLISH = Method(60, 40, "_ssbb")
_CONTENT_HEADER = struct.Struct(">BHIHHQ")


def placeholder_slots(head: bytes) -> list[tuple[int, int, int]]:
    """Return the start, the end and the kind of each placeholder."""
    return [
        (found.start(), found.end(), kind)
        for kind, placeholder in PLACEHOLDERS.items()
        for found in re.finditer(re.escape(placeholder.encode()), head)
    ]


def cut(head: bytes, slots: list[tuple[int, int, int]], rest: bytes) -> Template:
    """Make a template of the bytes before the stamp and those after it."""
    pieces, kinds, at = [], [], 0
    for start, stop, kind in sorted(slots):
        pieces.append(head[at:start])
        kinds.append(kind)
        at = stop
    return Template([*pieces, head[at:]], bytes(kinds), rest, len(head) + len(rest))


@dataclass
class TemplateBuilder:
    """Builds the template of each publishing channel."""

    workload: Workload
    topology: Topology

    def __post_init__(self) -> None:
        self._body = lru_cache(maxsize=None)(self._frame_body)

    def build(self, channel: int, frame_bytes_max: int, queues: range) -> Template:
        room = frame_bytes_max - OVERHEAD_BYTES
        queue = digits(queues[0]) if len(queues) == 1 else PLACEHOLDERS[QUEUE]
        body_prefix, body_rest = self._body(channel, room)
        head = self._head(channel, room, queue, 0) + body_prefix
        slots = placeholder_slots(head)
        if self.workload.priority:
            other = self._head(channel, room, queue, 1)
            at = next(at for at, octet in enumerate(other) if octet != head[at])
            slots.append((at, at + 1, PRIORITY))
        return cut(head, slots, body_rest)

    def _frame_body(self, channel: int, room: int) -> tuple[bytes, bytes]:
        """Return the bytes of the body frames before the stamp, and those after it."""
        framed = b"".join(body_frames(channel, room, bytes(self.workload.size)))
        return framed[:PREFIX_BYTES], framed[PREFIX_BYTES + STAMP_BYTES :]

    def _head(self, channel: int, room: int, queue: str, priority: int) -> bytes:
        """Encode the method and header frames."""
        workload, topology = self.workload, self.topology
        key = PLACEHOLDERS[KEY] if workload.keys > 1 else digits(0)
        properties = self._properties(queue, key, priority)
        size = _CONTENT_HEADER.size - PREFIX_BYTES + len(properties)
        if size > room:
            raise WorkloadError(f"the headers do not fit in the broker's frames of {room} bytes")
        address = topology.exchange, topology.routing_key(queue, key)
        return (
            _PUBLISH.frame(channel, *address, workload.mandatory, False)
            + _CONTENT_HEADER.pack(HEADER, channel, size, BASIC_CLASS, 0, workload.size)
            + properties
            + bytes([FRAME_END])
        )

    def _properties(self, queue: str, key: str, priority: int) -> bytes:
        workload, number = self.workload, PLACEHOLDERS[NUMBER]
        headers = self.topology.routing_headers(queue, key)
        properties: dict[str, object] = {
            "delivery_mode": 2 if workload.persistent else 1,
            "priority": priority if workload.priority else None,
            "expiration": None if workload.ttl is None else str(workload.ttl),
        }
        if workload.changing_headers:  # As a task queue's library would send them.
            identifier = f"00000000-0000-4000-8000-{number}"
            headers |= {"task": "orders.charge", "trace": identifier, "retries": 0}
            properties |= {"content_type": "application/json", "message_id": identifier}
        for name, value in workload.headers.items():
            if isinstance(value, str):
                value = value.replace("{key}", key).replace("{number}", number)
            headers[name] = value
        return encode_properties(properties | {"headers": headers or None})
