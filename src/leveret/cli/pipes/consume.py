"""`leveret consume`: prints a queue's messages, and acknowledges each only once it is safe.

The broker sends at most the acknowledged messages plus the prefetch. So that it sends no more than
`--count`, the last acknowledgements wait until the consumer is cancelled.
"""

import base64
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import click

from leveret.broker.errors import RefusalError
from leveret.broker.named_properties import decode_properties
from leveret.broker.queue.stream_options import parse_age_ms
from leveret.broker.stream.start import OFFSET, TIMESTAMP
from leveret.broker.stream.start_text import parse_start
from leveret.cli.errors import CommandError
from leveret.cli.pipes.output import STDOUT, Output
from leveret.cli.pipes.session import Session
from leveret.cli.text import compact_json, printable
from leveret.client.events import Cancelled, Delivery
from leveret.client.sockets import NO_DEADLINE_NS
from leveret.message.table import MalformedError, Timestamp, encode_table, to_text
from leveret.protocols.amqp091 import methods

Format = Literal["lines", "raw", "json"]

_CONSUMER_TAG = "leveret-consume"


def _as_json(delivery: Delivery) -> bytes:
    """Render a delivery as a JSON line, with the field names of the HTTP API's `get`."""
    try:
        payload, encoding = delivery.body.decode(), "string"
    except UnicodeDecodeError:
        payload, encoding = base64.b64encode(delivery.body).decode(), "base64"
    try:
        properties = _to_json_value(decode_properties(delivery.properties))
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


def _to_json_value(value: object) -> object:
    match value:
        case dict():
            return {name: _to_json_value(item) for name, item in value.items()}
        case list():
            return [_to_json_value(item) for item in value]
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


def stream_arguments(offset: str | None, name: str | None) -> bytes:
    """Encode where a consumer of a stream begins, and the name under which it stores its offset."""
    arguments: dict[str, object] = {}
    if offset is not None:
        try:
            start = parse_start(offset, 0)
        except RefusalError as refusal:
            raise click.BadParameter(refusal.detail, param_hint="--offset") from None
        arguments["x-stream-offset"] = int(start.value) if start.kind == OFFSET else offset
        if start.kind == TIMESTAMP and parse_age_ms(offset) is None:  # An age is the broker's.
            arguments["x-stream-offset"] = Timestamp(start.value // 1000)
            arguments["x-stream-timestamp-ms"] = int(start.value)
    if name is not None:
        arguments |= {"x-stream-automatic-offset-tracking": True, "x-stream-consumer-name": name}
    return encode_table(arguments) if arguments else b""


class Consumer:
    """Consumes one queue, and writes its messages to the output."""

    def __init__(
        self,
        session: Session,
        queue: str,
        output: Output,
        *,
        style: Format,
        count: int | None,
        prefetch: int,
        arguments: bytes,
    ) -> None:
        self._arguments = arguments
        self._session = session
        self._queue = queue
        self._output = output
        self._render = _renderer(style)
        self._count = count
        self._prefetch = min(prefetch, count or prefetch)
        self._printed = self._acked = 0  # Both are also delivery tags, which count from 1.

    def run(self, idle_s: float | None) -> None:
        session = self._session
        session.call(methods.BASIC_QOS, 0, self._prefetch, False)
        flags = [False] * 4
        session.call(methods.BASIC_CONSUME, self._queue, _CONSUMER_TAG, *flags, self._arguments)
        try:
            with suppress(BrokenPipeError):
                self._print_until_done(idle_s)
                session.call(methods.BASIC_CANCEL, _CONSUMER_TAG, False)
                self._print_arrivals()  # Some may already have been in flight.
        finally:
            session.protocol.request(methods.BASIC_CANCEL, _CONSUMER_TAG, True)
            self._ack_through(self._printed)

    def _print_until_done(self, idle_s: float | None) -> None:
        idle_ns = NO_DEADLINE_NS if idle_s is None else int(idle_s * 1e9)
        deadline_ns = time.monotonic_ns() + idle_ns
        while self._count is None or self._printed < self._count:
            if not self._session.events:
                if time.monotonic_ns() >= deadline_ns:
                    return
                self._session.poll(deadline_ns)
            if self._print_arrivals():
                deadline_ns = time.monotonic_ns() + idle_ns

    def _print_arrivals(self) -> bool:
        """Print the deliveries that have arrived, and return whether there were any."""
        events = self._session.take_events()
        deliveries = [event for event in events if isinstance(event, Delivery)]
        if self._count is not None:
            del deliveries[self._count - self._printed :]  # A broker may ignore the prefetch.
        for first in range(0, len(deliveries), self._output.batch_max):
            self._print(deliveries[first : first + self._output.batch_max])
        if any(isinstance(event, Cancelled) for event in events):
            raise CommandError(f"the broker cancelled the consumer; is queue '{self._queue}' gone?")
        return bool(deliveries)

    def _print(self, deliveries: list[Delivery]) -> None:
        data = b"".join(map(self._render, deliveries))
        with self._session.blocking():
            self._output.deliver(data)
            self._printed += len(deliveries)
        allowed = self._printed if self._count is None else self._count - self._prefetch
        self._ack_through(min(self._printed, allowed))

    def _ack_through(self, tag: int) -> None:
        if tag > self._acked:
            self._session.protocol.ack_through(tag)
            self._acked = tag
