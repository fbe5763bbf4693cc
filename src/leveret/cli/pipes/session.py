"""The socket, the heartbeats and the signals around the AMQP client.

Ctrl-C and SIGTERM take effect only while the command waits. They can therefore never tear a frame,
and the connection can still be closed properly, with its last acknowledgements.
"""

import select
import signal
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import unquote

from leveret.cli.address import AMQP_PORTS, Address, parse_address
from leveret.cli.errors import CommandError, cause
from leveret.client.protocol import ClientError, ClientProtocol, Event, Opened, Reply
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.methods import Method

_CONNECT_S = 30.0
_GOODBYE_S = 5.0
_READ_BYTES = _WRITE_BYTES = 1 << 18
_SILENT_INTERVALS_MAX = 3
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


class Connection:
    def __init__(self, address: Address, client: ClientProtocol, connected: socket.socket) -> None:
        self.client = client
        self.events: list[Event] = []
        self._address = address
        self._socket = connected
        self._heard_at = self._sent_at = time.monotonic()
        self._signal: int | None = None
        self._is_waiting = False
        self._is_lost = False
        self._in_use = threading.Lock()  # Held by the main thread, except in `unattended`.
        self._in_use.acquire()
        connected.setblocking(False)

    def open(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note_signal)
        if not self._await(Opened(), _CONNECT_S):
            raise CommandError(f"{self._address} did not finish the AMQP handshake")
        if self.client.heartbeat_s:
            threading.Thread(target=self._beat_while_unattended, daemon=True).start()

    def call(self, method: Method, *values: object) -> None:
        """Returns once it is answered. Other events stay in `events`."""
        self.client.request(method, *values)
        self._await(Reply(method.id + 1), None)

    def declare_queue(self, name: str) -> None:
        self.call(methods.QUEUE_DECLARE, name, False, True, False, False, False, b"")

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def close(self) -> None:
        """The broker's answer shows that it has seen every acknowledgement."""
        with suppress(CommandError):
            if self.client.is_open and not self._is_lost:
                self.client.close()
                self._await(Reply(methods.CONNECTION_CLOSE_OK.id), _GOODBYE_S)
        self._send()

    def wait(self, timeout_s: float | None = None, descriptor: int | None = None) -> bool:
        """Sends and receives once. Returns whether `descriptor` can be read."""
        if heartbeat_s := self.client.heartbeat_s:
            self._beat_if_due(heartbeat_s)
            timeout_s = min(heartbeat_s / 4, heartbeat_s if timeout_s is None else timeout_s)
        self._send()
        own = self._socket.fileno()
        readers = [own] if descriptor is None else [own, descriptor]
        with self._interruptible():
            readable = select.select(readers, [own] if self.client.output else [], [], timeout_s)[0]
        if own in readable:
            self._receive()
        elif (
            heartbeat_s and time.monotonic() - self._heard_at > _SILENT_INTERVALS_MAX * heartbeat_s
        ):
            raise self._lost("its heartbeats have stopped")
        return descriptor in readable

    @contextmanager
    def unattended(self) -> Iterator[None]:
        """Around something that may block for long. A thread sends the heartbeats meanwhile."""
        self._send()
        self._in_use.release()
        try:
            with self._interruptible():
                yield
        finally:
            self._in_use.acquire()

    def _await(self, expected: Event, timeout_s: float | None) -> bool:
        began = time.monotonic()
        while expected not in self.events:
            left_s = None if timeout_s is None else began + timeout_s - time.monotonic()
            if left_s is not None and left_s <= 0:
                return False
            self.wait(left_s)
        self.events.remove(expected)
        return True

    def _beat_if_due(self, heartbeat_s: int) -> None:
        if not self.client.output and time.monotonic() - self._sent_at >= heartbeat_s / 4:
            self.client.send_heartbeat()

    def _beat_while_unattended(self) -> None:
        while heartbeat_s := self.client.heartbeat_s:
            time.sleep(heartbeat_s / 4)
            with self._in_use:
                self._beat_if_due(heartbeat_s)
                self._send()

    def _send(self) -> None:
        output = self.client.output
        try:
            while output:
                del output[: self._socket.send(output[:_WRITE_BYTES])]
                self._sent_at = time.monotonic()
        except _NOT_READY:
            pass
        except OSError:
            output.clear()  # Reading will fail too, after any last words of the broker.

    def _receive(self) -> None:
        """One read takes a whole TLS record, so none of it stays where `select` cannot see it."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except _NOT_READY:
            return
        except OSError as error:
            raise self._lost(cause(error)) from None
        if not data:
            raise self._lost("it hung up")
        self._heard_at = time.monotonic()
        try:
            self.client.feed(data, self.events)
        except ClientError as error:
            raise CommandError(str(error)) from None

    def _lost(self, why: str) -> CommandError:
        self._is_lost = True
        return CommandError(f"lost {self._address}: {why}")

    def _note_signal(self, number: int, _frame: object) -> None:
        if self._is_waiting:
            self._is_waiting = False
            raise Signalled(number)
        self._signal = number

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        self._is_waiting = True
        try:
            if self._signal is not None:
                number, self._signal = self._signal, None
                raise Signalled(number)
            yield
        finally:
            self._is_waiting = False


@contextmanager
def connect(url: str, ca_file: str | None) -> Iterator[Connection]:
    address = parse_address(url, AMQP_PORTS, ca_file)
    client = client_for(address)
    try:
        with closing(address.connect(_CONNECT_S)) as connected:
            connection = Connection(address, client, connected)
            with closing(connection):
                connection.open()
                yield connection
    except ClientError as error:
        raise CommandError(str(error)) from None
    except Signalled as signalled:
        raise SystemExit(signalled.status) from None


def client_for(address: Address) -> ClientProtocol:
    vhost = unquote(address.path[1:], errors="surrogateescape") or "/"
    if len(vhost.encode(errors="replace")) > 255:
        raise CommandError("the virtual host's name has more than 255 bytes")
    return ClientProtocol(address.user, address.password, vhost, _heartbeat_s(address))


def _heartbeat_s(address: Address) -> int | None:
    text = address.query.get("heartbeat")
    if text is not None and not (text.isdecimal() and int(text) < 1 << 16):
        raise CommandError("the URL's heartbeat must be a number of seconds")
    return None if text is None else int(text)
