"""Puts together a message that arrives in several transfer frames."""

from typing import final

from mypy_extensions import i64

from leveret.broker.context import BrokerContext
from leveret.message.amqp10.decoder import MessageDecoder
from leveret.message.amqp10.splitter import PayloadSplitter, Range
from leveret.message.message import Message
from leveret.protocols.common.body_assembler import PIECE_BYTES_MAX, BodyAssembler
from leveret.runtime.future import Future


@final
class MessageAssembler:
    """Gathers one message. Its payload goes to memory or to a file, as any large body does."""

    def __init__(self, context: BrokerContext, decoder: MessageDecoder) -> None:
        self._context, self._decoder = context, decoder
        self.size: i64 = 0  # Of all sections so far.
        self.splitter = PayloadSplitter()
        self._body: BodyAssembler | None = None
        self._unwritten: list[Range] = []  # At most one, while the disk has no room for it.

    def add(self, data: bytes, at: i64, end: i64) -> Future | None:
        """Append `data[at:end]`, or raise `DecodeError`.

        If the disk has no room, return what to wait for before calling again with the same bytes.
        """
        if not self._unwritten:
            self._unwritten = _joined(self.splitter.split(data, at, end))
        blocked = self._write_payload()
        if blocked is None:
            self.size += end - at
        return blocked

    def complete(self, address: bytes) -> Message:
        """Return the scanned message, or raise `DecodeError`."""
        message = self.splitter.finish(self._decoder, address)
        if self._body is not None:
            self._body.complete(message)
        return message

    def release(self) -> None:
        """Free the payload's memory budget or file. Call this once the message is published."""
        if self._body is not None:
            self._body.release()
            self._body = None

    def _write_payload(self) -> Future | None:
        while self._unwritten:
            if self._body is None:
                self._body = BodyAssembler(self._context, self.splitter.announced)
            data, at, end = self._unwritten[-1]
            stop = min(end, at + PIECE_BYTES_MAX)
            blocked = self._body.add(data, at, stop)
            if blocked is not None:
                return blocked
            self._unwritten.pop()
            if stop < end:
                self._unwritten.append((data, stop, end))
        return None


def _joined(ranges: list[Range]) -> list[Range]:
    """Return the payload of many sections as one range, so that it takes one write to a file."""
    if len(ranges) <= 1:
        return ranges
    data = b"".join([source[at:end] for source, at, end in ranges])
    return [(data, 0, len(data))]
