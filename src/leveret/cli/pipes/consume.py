"""From a queue to standard output. A message is acknowledged only once it is safe there.

The broker sends at most the acknowledged messages plus the prefetch. So that it sends no more than
a count, the last acknowledgements wait until the consumer is cancelled.
"""

import base64
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from leveret.cli.errors import CommandError
from leveret.cli.pipes.output import STDOUT, Output
from leveret.cli.pipes.session import Connection
from leveret.cli.text import compact_json, printable
from leveret.client.protocol import Cancelled, Delivery
from leveret.message.table import MalformedError, Timestamp, to_text
from leveret.protocols.amqp091 import methods
from leveret.protocols.common.named_properties import decode_properties

Format = Literal["lines", "raw", "json"]

_CONSUMER_TAG = "leveret-consume"


def _as_json(delivery: Delivery) -> bytes:
    """With the field names of the HTTP API's `get`."""
    try:
        payload, encoding = delivery.body.decode(), "string"
    except UnicodeDecodeError:
        payload, encoding = base64.b64encode(delivery.body).decode(), "base64"
    try:
        properties = _plain(decode_properties(delivery.properties))
    except MalformedError as error:
        raise CommandError(f"cannot decode a message's properties: {error}") from None
    exchange, routing_key = delivery.exchange_and_key()
    line = {
        "exchange": exchange,
        "routing_key": routing_key,
        "redelivered": delivery.is_redelivered,
        "properties": properties,
        "payload": payload,
        "payload_encoding": encoding,
    }
    return compact_json(line).encode() + b"\n"


def _plain(value: object) -> object:
    match value:
        case dict():
            return {name: _plain(item) for name, item in value.items()}
        case list():
            return [_plain(item) for item in value]
        case Timestamp():
            return value.seconds
        case bytes():
            return base64.b64encode(value).decode()
        case None | str() | int():
            return value
        case float() if value - value == 0:
            return value
    return str(value)  # A decimal, or a float that JSON lacks.


def _for_terminal(delivery: Delivery) -> bytes:
    return ("\n".join(map(printable, to_text(delivery.body).split("\n"))) + "\n").encode()


def _renderer(style: Format) -> Callable[[Delivery], bytes]:
    if style == "json":
        return _as_json
    if style == "raw":
        return lambda delivery: delivery.body
    return _for_terminal if os.isatty(STDOUT) else lambda delivery: delivery.body + b"\n"


class Consumer:
    def __init__(
        self,
        connection: Connection,
        queue: str,
        output: Output,
        style: Format,
        count: int | None,
        prefetch: int,
    ) -> None:
        self._connection = connection
        self._queue = queue
        self._output = output
        self._render = _renderer(style)
        self._count = count
        self._prefetch = min(prefetch, count or prefetch)
        self._printed = self._acked = 0  # Also delivery tags, which count from 1.

    def run(self, idle_s: float | None) -> None:
        connection = self._connection
        connection.call(methods.BASIC_QOS, 0, self._prefetch, False)
        flags = [False] * 4
        connection.call(methods.BASIC_CONSUME, self._queue, _CONSUMER_TAG, *flags, b"")
        try:
            with suppress(BrokenPipeError):
                self._print_until_done(idle_s)
                connection.call(methods.BASIC_CANCEL, _CONSUMER_TAG, False)
                self._print_arrivals()  # Any that were already on their way.
        finally:
            connection.client.request(methods.BASIC_CANCEL, _CONSUMER_TAG, True)
            self._ack_through(self._printed)

    def _print_until_done(self, idle_s: float | None) -> None:
        busy_at = time.monotonic()
        while self._count is None or self._printed < self._count:
            if not self._connection.events:
                left_s = None if idle_s is None else busy_at + idle_s - time.monotonic()
                if left_s is not None and left_s <= 0:
                    return
                self._connection.wait(left_s)
            if self._print_arrivals():
                busy_at = time.monotonic()

    def _print_arrivals(self) -> bool:
        events = self._connection.take_events()
        deliveries = [event for event in events if isinstance(event, Delivery)]
        if self._count is not None:
            del deliveries[self._count - self._printed :]  # From a broker that ignores prefetch.
        for first in range(0, len(deliveries), self._output.batch_max):
            self._print(deliveries[first : first + self._output.batch_max])
        if any(isinstance(event, Cancelled) for event in events):
            raise CommandError(f"the broker cancelled the consumer; is queue '{self._queue}' gone?")
        return bool(deliveries)

    def _print(self, deliveries: list[Delivery]) -> None:
        data = b"".join(map(self._render, deliveries))
        with self._connection.unattended():
            self._output.deliver(data)
            self._printed += len(deliveries)
        allowed = self._printed if self._count is None else self._count - self._prefetch
        self._ack_through(min(self._printed, allowed))

    def _ack_through(self, tag: int) -> None:
        if tag > self._acked:
            self._connection.client.ack_through(tag)
            self._acked = tag
