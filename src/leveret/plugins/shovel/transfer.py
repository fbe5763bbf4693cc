"""The messages of one connection to the source, on their way to the destination.

A message is acknowledged only when the destination has confirmed it and has not returned it. Until
then it stays in memory, and is sent again from there: handing it back would count against the
source's delivery limit, and could change its place. Only a large body is not kept, but passed on
in parts.

`_waiting`, `_unconfirmed` and `_refused` are each in the source's order, and all that waits is
later than the rest. So an acknowledgement may cover everything before the earliest of the rest.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.client.async_connection import Connection, ignore
from leveret.client.protocol import (
    Blocked,
    BodyPart,
    Cancelled,
    ClientError,
    Confirm,
    Delivery,
    Event,
    Flow,
    Returned,
    Unblocked,
)
from leveret.message.table import MalformedError
from leveret.plugins.shovel.definition import Definition
from leveret.plugins.shovel.rewriting import Rewriter
from leveret.protocols.amqp091 import methods

_OBJECT_BYTES = 512  # A delivery, its address and its place in a list.
_WRITE_BYTES = 256 << 10
_RETRY_SECONDS_MIN = 0.02
_RETRY_SECONDS_MAX = 1.0
_SEND_SINGLY_SECONDS = 10.0
_WIND_DOWN_SECONDS = 2.0


@dataclass
class Progress:
    """What outlasts a transfer."""

    held_bytes_max: Callable[[], int]
    report: Callable[[str | None], None]  # What holds it up.
    forwarded: int = 0
    remaining: int | None = None
    is_blocked: bool = False
    # After a refusal messages go singly, so that none overtakes another or is sent twice.
    sends_singly: bool = False


class Transfer:
    def __init__(self, source: Connection, definition: Definition, progress: Progress) -> None:
        self.is_consuming = False
        self.rewriter: Rewriter | None = None
        self._source = source
        self._definition = definition
        self._progress = progress
        self._deliveries_left: int | None = None  # How many more deliveries.
        self._consumer_tag = definition.consumer_tag or "shovel"
        self._source_error: str | None = (
            None  # It ends the source once all before it has been moved.
        )
        self._skips_parts = False
        self._unsent: deque[Delivery | BodyPart] = deque()
        self._unconfirmed: OrderedDict[int, Delivery] = OrderedDict()
        self._refused: list[Delivery] = []
        self._returned: set[int] = set()
        self._held_bytes = 0
        self._destination: Connection | None = None
        self._published = 0
        self._body_bytes_left = 0  # Of the body that is being passed on.
        self._flow_answers: list[bool] = []
        self._is_stopping = False
        self._singly_until = 0.0
        self._retry: asyncio.TimerHandle | None = None
        self._retry_seconds = _RETRY_SECONDS_MIN
        self._finished = asyncio.Event()

    async def consume(self, queue: str) -> None:
        definition, source = self._definition, self._source
        self.is_consuming = True
        self._deliveries_left = self._progress.remaining
        if self._deliveries_left == 0:
            return
        prefetch = min(definition.prefetch, self._deliveries_left or definition.prefetch)
        await source.call(methods.BASIC_QOS, 0, prefetch, False)
        source.listener = self._on_source_events
        flags, arguments = [False] * 4, definition.consumer_arguments
        await source.call(methods.BASIC_CONSUME, queue, self._consumer_tag, *flags, arguments)

    async def run(self, destination: Connection) -> None:
        """Returns when no message remains to be moved. Raises if either connection fails."""
        self._destination, self._published = destination, 0
        destination.listener = self._on_destination_events
        if self._progress.sends_singly:
            self._start_sending_singly()
        try:
            await self._advance_until_finished(destination)
        except asyncio.CancelledError:
            self._is_stopping = True
            with contextlib.suppress(ClientError, TimeoutError):
                async with asyncio.timeout(_WIND_DOWN_SECONDS):
                    await self._advance_until_finished(destination)
            raise
        except ClientError as error:
            self._progress.sends_singly |= error.code not in (0, ReplyCode.CONNECTION_FORCED)
            raise
        finally:
            self._detach(destination)

    async def _advance_until_finished(self, destination: Connection) -> None:
        self._advance()
        at_rest = asyncio.ensure_future(self._finished.wait())
        failures = [self._source.failure, destination.failure]
        either: list[asyncio.Future[Any]] = [at_rest, *failures]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            at_rest.cancel()
        for failure in failures:
            if failure.done() and not (self._finished.is_set() and failure is destination.failure):
                raise ClientError(str(failure.result()), failure.result().code)

    def _detach(self, destination: Connection) -> None:
        destination.listener = ignore
        # No goodbye may come in the middle of a body, and a broker that blocks would read none.
        if self._body_bytes_left or (
            self._progress.is_blocked and self._definition.awaits_confirms
        ):
            destination.client.is_open = False
        if self._retry is not None:
            self._retry.cancel()
        self._refused += self._unconfirmed.values()
        self._unconfirmed.clear()
        self._flow_answers.clear()
        self._destination, self._retry, self._body_bytes_left = None, None, 0
        self._progress.is_blocked = False
        self._resend_refused(destination.error("a large message must be fetched again"))

    def _on_source_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Delivery):
                self._skips_parts = self._deliveries_left == 0
                if not self._skips_parts:
                    self._on_delivery(event)
            elif isinstance(event, BodyPart) and not self._skips_parts:
                self._unsent.append(event)
                self._held_bytes += len(event.data) + _OBJECT_BYTES
            elif isinstance(event, Cancelled):
                self._source_error = "the broker cancelled the consumer"
        self._advance()

    def _on_delivery(self, message: Delivery) -> None:
        assert self.rewriter is not None
        try:
            self.rewriter.rewrite(message)
        except (MalformedError, RefusalError, IndexError) as error:
            self._deliveries_left = 0  # Or a later acknowledgement would cover this one.
            self._source_error, self._skips_parts = f"cannot change a message: {error}", True
            return
        self._unsent.append(message)
        self._held_bytes += len(message.body) + len(message.properties) + _OBJECT_BYTES
        if self._deliveries_left is not None:
            self._deliveries_left -= 1
            if not self._deliveries_left:
                self._source.client.request(methods.BASIC_CANCEL, self._consumer_tag, False)

    def _on_destination_events(self, events: list[Event]) -> None:
        destination, moved = self._destination, list[Delivery]()
        assert destination is not None
        for event in events:
            match event:
                case Confirm():
                    self._on_confirm(event, moved)
                case Returned(address, body):
                    # It has no number, so any like it that are under way count as returned too.
                    self._returned.add(hash((address, body)))
                    if self._definition.destination.queue is not None:
                        destination.fail(destination.error("the queue is gone"))
                case Blocked(reason):
                    self._set_blocked(f"the destination blocks publishers: {reason}")
                case Unblocked():
                    self._set_blocked(None)
                case Flow(is_active):
                    self._flow_answers.append(is_active)
                    self._set_blocked(None if is_active else "the destination stopped the flow")
        self._acknowledge(moved)
        self._advance()

    def _set_blocked(self, reason: str | None) -> None:
        self._progress.is_blocked = reason is not None
        self._progress.report(reason)

    def _on_confirm(self, confirm: Confirm, moved: list[Delivery]) -> None:
        unconfirmed, returned = self._unconfirmed, self._returned
        answered = []
        if confirm.is_multiple:
            while unconfirmed and next(iter(unconfirmed)) <= (confirm.tag or self._published):
                answered.append(unconfirmed.popitem(last=False)[1])
        elif confirm.tag in unconfirmed:
            answered.append(unconfirmed.pop(confirm.tag))
        if confirm.is_ack and not returned:
            moved += answered
            return
        for message in answered:
            if confirm.is_ack and hash((message.address, message.body)) not in returned:
                moved.append(message)
                continue
            if not self._refused:
                self._progress.report(_refusal_of(message, confirm.is_ack))
            self._refused.append(message)

    def _acknowledge(self, moved: list[Delivery]) -> None:
        if not moved or self._source.failure.done():
            return
        progress, client = self._progress, self._source.client
        rest = [*self._refused, *islice(self._unconfirmed.values(), 1)]
        earliest = min((message.tag for message in rest), default=1 << 64)
        through = 0
        for message in moved:
            self._held_bytes -= len(message.body) + len(message.properties) + _OBJECT_BYTES
            if message.tag > earliest:
                client.ack(message.tag)
            elif message.tag > through:
                through = message.tag
        if through:
            client.ack_through(through)
        progress.forwarded += len(moved)
        if progress.remaining is not None:
            progress.remaining -= len(moved)
        if not self._refused and not progress.is_blocked:
            self._retry_seconds = _RETRY_SECONDS_MIN
            progress.report(None)

    def _advance(self) -> None:
        destination, source, progress = self._destination, self._source, self._progress
        if destination is not None and not (destination.failure.done() or source.failure.done()):
            if self._refused and not self._unconfirmed and not self._body_bytes_left:
                self._retry_later(destination)
            try:
                self._send(destination)
            except ClientError as error:
                destination.fail(destination.error(str(error), error.code))
            if not self._definition.awaits_confirms and not self._body_bytes_left:
                sent = list(self._unconfirmed.values())
                self._unconfirmed.clear()
                self._acknowledge(sent)
        source.flush()
        if self._source_error is not None and not self._held_bytes:
            source.fail(source.error(self._source_error))
        needs_part = self._body_bytes_left > 0 and not self._unsent
        source.set_reading(needs_part or self._held_bytes < progress.held_bytes_max())
        if progress.remaining == 0 or (self._is_stopping and not self._unconfirmed):
            self._finished.set()

    def _send(self, destination: Connection) -> None:
        client, waiting, unconfirmed = destination.client, self._unsent, self._unconfirmed
        progress, mandatory = self._progress, self._definition.awaits_confirms
        if progress.sends_singly and time.monotonic() > self._singly_until:
            progress.sends_singly = False
        is_held_up = bool(self._refused or self._retry or self._is_stopping or progress.is_blocked)
        goes_singly = progress.sends_singly and mandatory
        while waiting and destination.is_writable:
            message = waiting[0]
            if isinstance(message, BodyPart):
                client.send_body(message.data)
                self._body_bytes_left -= len(message.data)
                self._held_bytes -= len(message.data) + _OBJECT_BYTES
            elif is_held_up or (goes_singly and unconfirmed):
                break
            else:
                client.begin_publish(message.address, mandatory, message.properties, message.size)
                client.send_body(message.body)
                self._body_bytes_left = message.size - len(message.body)
                self._published += 1
                unconfirmed[self._published] = message
            waiting.popleft()
            if len(client.output) > _WRITE_BYTES:
                destination.flush()
        while self._flow_answers and not self._body_bytes_left:
            client.request(methods.CHANNEL_FLOW_OK, self._flow_answers.pop(0))
        destination.flush()

    def _retry_later(self, destination: Connection) -> None:
        def resume() -> None:
            self._retry = None
            self._advance()

        self._start_sending_singly()
        self._resend_refused(destination.error("it refused a message of over 1 MiB"))
        self._retry = asyncio.get_running_loop().call_later(self._retry_seconds, resume)
        self._retry_seconds = min(2 * self._retry_seconds, _RETRY_SECONDS_MAX)

    def _resend_refused(self, if_not_kept: ClientError) -> None:
        self._returned.clear()
        if any(message.size > len(message.body) for message in self._refused):
            self._source.fail(if_not_kept)
            self._is_stopping = True
            self._unsent.clear()
        else:
            self._unsent.extendleft(sorted(self._refused, key=attrgetter("tag"), reverse=True))
        self._refused.clear()

    def _start_sending_singly(self) -> None:
        self._progress.sends_singly = True
        self._singly_until = time.monotonic() + _SEND_SINGLY_SECONDS


def _refusal_of(message: Delivery, is_returned: bool) -> str:
    exchange, key = message.exchange_and_key()
    what = "has no queue for" if is_returned else "refuses"
    return f"the destination {what} a message to exchange '{exchange}' with key '{key}'"
