"""Turns the transfers of one link into deliveries."""

from typing import Final

from leveret.client.events import Delivery
from leveret.client.spool import Spool
from leveret.message.amqp10.decoder import MessageDecoder
from leveret.message.amqp10.reading import DecodeError
from leveret.message.amqp10.splitter import PayloadSplitter
from leveret.message.message import NO_ADDRESS

MESSAGE_BYTES_MAX: Final = 1 << 30


class DeliveryAssembler:
    """Gathers one message at a time. A large payload goes to a temporary file."""

    def __init__(self) -> None:
        self._decoder = MessageDecoder(reads_address=True)
        self.abort()

    def abort(self) -> None:
        """Forget the message that has begun."""
        self._splitter: PayloadSplitter | None = None
        self._payload = bytearray()
        self._spool: Spool | None = None

    def add(self, data: bytes, at: int, end: int, memory_bytes_max: int) -> None:
        """Take a frame's payload, or raise `DecodeError` or `OSError`."""
        splitter = self._splitter = self._splitter or PayloadSplitter()
        ranges = splitter.split(data, at, end)
        if splitter.announced > MESSAGE_BYTES_MAX:
            raise DecodeError(f"its body has more than {MESSAGE_BYTES_MAX} bytes")
        for source, start, stop in ranges:
            self._payload += memoryview(source)[start:stop]
        if splitter.announced > memory_bytes_max:
            self._spool = self._spool or Spool()
            self._spool.append(memoryview(bytes(self._payload)))
            self._payload.clear()

    def finish(self, tag: int, data: bytes, at: int, end: int, memory_bytes_max: int) -> Delivery:
        """Take the last frame's payload, and return the delivery."""
        if self._splitter is None:
            message = self._decoder.decode(NO_ADDRESS, data, at, end)
            size = len(message.body)
        else:
            self.add(data, at, end, memory_bytes_max)
            message = self._splitter.finish(self._decoder, NO_ADDRESS)
            message.body, size = bytes(self._payload), self._splitter.announced
        parts = message.address, message.properties, message.body, size
        delivery = Delivery(tag, False, *parts, message.hidden_fields, self._spool)
        self.abort()
        return delivery
