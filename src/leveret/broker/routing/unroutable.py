"""Remembers the last messages that matched no binding, so that a search can say so."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from leveret.message.message import Message
from leveret.message.properties import (
    CORRELATION_ID,
    MESSAGE_ID,
    join_properties,
    split_properties,
)

SAMPLE_COUNT: Final = 1000

_UNTRIMMED_BYTES_MAX: Final = 512


@final
class UnroutableSample:
    """A ring of the addresses and ids of one virtual host's unroutable messages on this node.

    Messages are numbered from 0. A run of them with the same address and properties is one.
    """

    def __init__(self) -> None:
        self.end: i64 = 0  # The next message's number.
        self._addresses: list[bytes] = []
        # Short properties are kept as they are, since cutting them would slow each such publish.
        self._properties: list[bytes] = []
        self._times_ms = vec[i64]()

    def add(self, message: Message, wall_ms: i64) -> None:
        address, properties = message.address, message.properties
        if len(properties) > _UNTRIMMED_BYTES_MAX:
            properties = _only_ids(properties)
        index = (self.end + SAMPLE_COUNT - 1) % SAMPLE_COUNT
        if self.end and self._addresses[index] == address and self._properties[index] == properties:
            self._times_ms[index] = wall_ms
            return
        index = self.end % SAMPLE_COUNT
        if self.end < SAMPLE_COUNT:
            self._addresses.append(address)
            self._properties.append(properties)
            self._times_ms = append(self._times_ms, wall_ms)
        else:
            self._addresses[index] = address
            self._properties[index] = properties
            self._times_ms[index] = wall_ms
        self.end += 1

    def since(self, first: i64) -> list[tuple[int, Message, int]]:
        """Return those from a number on: each one's number, its address and ids, and its time."""
        found: list[tuple[int, Message, int]] = []
        for number in range(max(first, self.end - len(self._addresses)), self.end):
            index = number % SAMPLE_COUNT
            message = Message(self._addresses[index], _only_ids(self._properties[index]), b"")
            found.append((number, message, self._times_ms[index]))
        return found


def _only_ids(properties: bytes) -> bytes:
    values = split_properties(properties)
    return join_properties(
        {number: values[number] for number in (CORRELATION_ID, MESSAGE_ID) if number in values}
    )
