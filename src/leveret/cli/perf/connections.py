"""Many AMQP connections on one thread, with their heartbeats."""

import select
import selectors
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from leveret.cli.address import Address
from leveret.cli.errors import CommandError, cause
from leveret.cli.pipes.session import client_for
from leveret.client.perf.fast_path import FrameParser, OutputBuffer
from leveret.client.perf.pacer import NEVER_NS
from leveret.client.perf.topology import Request
from leveret.client.protocol import Blocked, Cancelled, ClientError, Event, Opened, Reply, Unblocked
from leveret.message.table import MalformedError
from leveret.protocols.amqp091 import methods

TICK_NS = 100_000_000

_READ_BYTES = 1 << 18
_TLS_RECORD_BYTES = 1 << 14
_REQUESTS_AT_ONCE = 50
_SILENT_INTERVALS_MAX = 3
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class InterruptedWaitError(CommandError):
    def __init__(self) -> None:
        super().__init__("interrupted")


def _batches(requests: Iterable[Request]) -> Iterator[list[Request]]:
    remaining = iter(requests)
    return iter(lambda: list(islice(remaining, _REQUESTS_AT_ONCE)), [])


class Link:
    """`client` conducts the handshake and reads what is rare. `line` carries the messages."""

    def __init__(self, network: "Network", address: Address, name: str, channels: int) -> None:
        self.client = client_for(address)
        self.client.name, self.client.channels_max = name, channels
        self.line = FrameParser(network.written)
        self.address = address
        self.socket = address.connect(network.timeout_s)
        self.socket.setblocking(False)
        self.awaited = 1  # Answers. The first is that channel 1 is open.
        self.replies: list[Reply] = []
        self.blocked_for: str | None = None
        self._network = network
        self._heard_ns = self._beat_ns = time.monotonic_ns()

    def request(self, request: Request, channel: int = 1) -> None:
        method, values = request
        self.line.output.writer().write(method.frame(channel, *values))
        self.awaited += 1

    def refuse_if_blocked(self) -> None:
        if self.blocked_for is not None:
            raise CommandError(f"the broker still blocks publishers: {self.blocked_for}")

    def say_goodbye(self) -> None:
        self.client.close()
        self.awaited += 1
        self.pass_on_output()

    def pass_on_output(self) -> None:
        if self.client.output:
            self.line.output.writer().write(self.client.output)
            self.client.output.clear()

    def send(self) -> None:
        output = self.line.output
        chunks = output.chunks
        try:
            while chunks:
                sent = self.socket.send(chunks[0])
                if sent < len(chunks[0]):
                    chunks[0] = memoryview(chunks[0])[sent:]
                else:
                    chunks.popleft()
        except _NOT_READY:
            pass
        except OSError:
            chunks.clear()  # Reading will fail too, after any last words of the broker.
        if output.is_backed_up != bool(chunks):
            output.is_backed_up = bool(chunks)
            self._network.watch_writes(self, output.is_backed_up)

    def receive(self) -> None:
        try:
            data = self.socket.recv(_READ_BYTES)
            if self.address.tls is not None and len(data) == _TLS_RECORD_BYTES:
                data = self._with_further_records(data)
        except _NOT_READY:
            return
        except OSError as error:
            raise self._lost(cause(error)) from None
        if not data:
            raise self._lost("it hung up")
        self._heard_ns = time.monotonic_ns()
        try:
            others = self.line.feed(data, self._heard_ns)
        except (MalformedError, IndexError):
            raise self._lost("it does not speak AMQP 0-9-1") from None
        if others:
            self._take_others(others)

    def keep_alive(self, now_ns: int) -> None:
        if not (self.client.heartbeat_s and self.client.is_open):
            return
        interval_ns = self.client.heartbeat_s * 10**9
        if now_ns - self._heard_ns > _SILENT_INTERVALS_MAX * interval_ns:
            raise self._lost("its heartbeats have stopped")
        if now_ns - self._beat_ns > interval_ns // 4 and not self.line.output.is_backed_up:
            self._beat_ns = now_ns
            self.client.send_heartbeat()
            self.pass_on_output()

    def _with_further_records(self, first: bytes) -> bytes:
        records = [first]
        with suppress(OSError):  # A failure is met again by the next read.
            while len(records) < _READ_BYTES // _TLS_RECORD_BYTES:
                records.append(self.socket.recv(_READ_BYTES))
        return b"".join(records)

    def _take_others(self, frames: bytes) -> None:
        events: list[Event] = []
        try:
            self.client.feed(frames, events)
        except ClientError as error:
            self._network.drop(self)
            raise CommandError(str(error)) from None
        self.pass_on_output()
        for event in events:
            match event:
                case Reply(methods.CONNECTION_CLOSE_OK.id):
                    self._network.drop(self)
                case Reply() | Opened():
                    self.awaited -= 1
                    if isinstance(event, Reply):
                        self.replies.append(event)
                case Blocked(reason):
                    self.blocked_for = reason
                case Unblocked():
                    self.blocked_for = None
                case Cancelled():
                    raise CommandError("the broker cancelled a consumer; is its queue gone?")

    def _lost(self, why: str) -> CommandError:
        self._network.drop(self)
        return CommandError(f"lost {self.address}: {why}")


class Network:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.interruptions = 0  # Signals that nobody has acted on yet.
        self.written: list[OutputBuffer] = []
        self.links: dict[OutputBuffer, Link] = {}
        self._selector = selectors.DefaultSelector()
        self._tick_ns = 0

    def dial(self, address: Address, name: str, channels: int = 1) -> Link:
        """It is open once nothing is `awaited`."""
        link = Link(self, address, name, channels)
        self.links[link.line.output] = link
        self._selector.register(link.socket, selectors.EVENT_READ, link)
        link.pass_on_output()
        return link

    def connect(self, address: Address, name: str, channels: int = 1) -> Link:
        link = self.dial(address, name, channels)
        self.await_answers(link)
        for number in range(2, channels + 1):
            link.request((methods.CHANNEL_OPEN, ("",)), number)
        self.await_answers(link)
        return link

    def is_open(self, link: Link) -> bool:
        return link.line.output in self.links

    def drop(self, link: Link) -> None:
        if self.links.pop(link.line.output, None):
            self._selector.unregister(link.socket)
            link.socket.close()
            link.awaited = 0

    def watch_writes(self, link: Link, is_wanted: bool) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if is_wanted else 0)
        self._selector.modify(link.socket, events, link)

    def carry_out(self, link: Link, requests: Iterable[Request]) -> None:
        """They have no answers, so that one sync can serve many. A question follows them."""
        for some in _batches(requests):
            for method, values in some:
                link.line.output.writer().write(method.frame(1, *values))
            link.request((methods.BASIC_QOS, (0, 0, False)))
            self.await_answers(link)

    def replies(self, link: Link, requests: Iterable[Request]) -> Iterator[Reply]:
        for some in _batches(requests):
            for request in some:
                link.request(request)
            yield from self.await_answers(link)

    def hang_up(self, links: Iterable[Link]) -> None:
        """The broker's answer shows that it has read all. One that blocks would never give it."""
        still_open = [link for link in links if self.is_open(link)]
        try:
            polite = [link for link in still_open if link.blocked_for is None]
            for link in polite:
                link.say_goodbye()
            for link in polite:
                self.await_answers(link)
        finally:
            for link in still_open:
                self.drop(link)

    def await_answers(self, link: Link) -> list[Reply]:
        awaited, since = link.awaited, time.monotonic()
        while link.awaited > 0:
            if self.interruptions:
                self.interruptions = 0
                raise InterruptedWaitError
            if link.awaited != awaited:
                awaited, since = link.awaited, time.monotonic()
            elif time.monotonic() - since > self.timeout_s:
                link.refuse_if_blocked()
                raise CommandError(f"{link.address} did not answer in {self.timeout_s:g} s")
            self.exchange()
        replies, link.replies = link.replies, []
        return replies

    def exchange(self, until_ns: int = NEVER_NS) -> None:
        """Sends what is written, and reads once from each connection that has something.

        It waits no longer than a tick.
        """
        for output in self.written:
            output.flush()
            if not output.is_backed_up and (link := self.links.get(output)):
                link.send()
        self.written.clear()
        timeout_ns = min(until_ns - time.monotonic_ns(), TICK_NS)
        if 0 < timeout_ns < TICK_NS:  # A selector would round it up to a millisecond.
            select.select([self._selector], [], [], timeout_ns / 1e9)
            timeout_ns = 0
        for key, events in self._selector.select(timeout_ns / 1e9):
            if events & selectors.EVENT_WRITE:
                key.data.send()
            if events & selectors.EVENT_READ:
                key.data.receive()
        if (now_ns := time.monotonic_ns()) > self._tick_ns:
            self._tick_ns = now_ns + TICK_NS
            for link in list(self.links.values()):
                link.keep_alive(now_ns)

    def close(self) -> None:
        for link in list(self.links.values()):
            self.drop(link)
        self._selector.close()
