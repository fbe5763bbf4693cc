"""A raw AMQP 1.0 client, which sends exactly the frames that a test asks for."""

import socket
from collections import deque
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from leveret.message.amqp10 import codes, values
from leveret.message.amqp10.types import Described
from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.frames import AMQP_HEADER, SASL_HEADER, UINT_MAX

TIMEOUT_SECONDS = 20


def queue_address(name):
    return f"/queues/{quote(name, safe='')}"


def message(body, *, durable=False, **application_properties):
    """Return an encoded message with one data section."""
    sections = [values.composite(codes.HEADER, True)] if durable else []
    if application_properties:
        sections.append(Described(codes.APPLICATION_PROPERTIES, application_properties))
    return b"".join(map(values.encode, [*sections, Described(codes.DATA, body)]))


@dataclass
class Delivery:
    """A message that has arrived, with the first of its transfers."""

    transfer: p.Transfer
    payload: bytes
    frame_count: int = 1

    @property
    def id(self):
        return self.transfer.delivery_id

    def section(self, code, default=None):
        at = 0
        while at < len(self.payload):
            section, at = values.decode_at(self.payload, at, len(self.payload))
            if section.code == code:
                return section.value
        return default

    @property
    def body(self):
        return self.section(codes.DATA)

    @property
    def annotations(self):
        return self.section(codes.MESSAGE_ANNOTATIONS, {})

    @property
    def history(self):
        """Its header's `first-acquirer` and `delivery-count`."""
        header = [*self.section(codes.HEADER, []), *[None] * 5]
        return bool(header[3]), header[4] or 0


class RawClient:
    """One connection. The methods that take no channel use the session on channel 0."""

    def __init__(self, url, sock=None):
        self._start(url)
        self.socket = sock or socket.create_connection((self.url.hostname, self.url.port))
        self.socket.settimeout(TIMEOUT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self.socket.makefile("rb")

    def _start(self, url):
        self.url = urlsplit(url)
        self.skipped = deque()  # The flows that `expect` has passed over.
        self.next_outgoing_id = self.next_incoming_id = self.next_delivery_id = 0
        self.incoming_window = UINT_MAX >> 1
        self._next_handle = 0

    def close(self):
        self._input.close()
        self.socket.close()

    # Frames

    def write(self, data):
        self.socket.sendall(data)

    def send(self, performative, payload=b"", channel=0):
        self.write(p.frame(channel, performative, payload))

    def read_bytes(self, count):
        return self._input.read(count)

    def read(self):
        """Return the next frame's performative, which is None if it is empty, and its payload."""
        header = self.read_bytes(8)
        if len(header) < 8:
            raise EOFError("the broker has closed the socket")
        self.frame_size = int.from_bytes(header[:4], "big")
        body = self.read_bytes(self.frame_size - 8)
        performative, at = p.decode(body) if body else (None, 0)
        self.next_incoming_id += isinstance(performative, p.Transfer)
        return performative, body[at:]

    def expect(self, kind):
        """Return the next performative, which must be of that kind. Other flows are skipped."""
        while True:
            performative, self.payload = self.read()
            if isinstance(performative, kind):
                return performative
            assert performative is None or isinstance(performative, p.Flow), performative
            self.skipped.append(performative)

    def expect_error(self, kind):
        """Return the condition of the next `detach`, `end` or `close`."""
        return self.expect(kind).error.condition

    # Opening

    def login_frames(self):
        name, password = unquote(self.url.username), unquote(self.url.password)
        return SASL_HEADER + p.frame(0, p.SaslInit("PLAIN", f"\0{name}\0{password}".encode()))

    def read_login(self):
        assert self.read_bytes(8) == SASL_HEADER
        self.mechanisms = self.expect(p.SaslMechanisms).sasl_server_mechanisms
        return self.expect(p.SaslOutcome).code

    def open(self, **fields):
        """Log in and open the URL's virtual host. `opened` is then the broker's answer."""
        vhost = unquote(self.url.path[1:]) or "/"
        request = p.Open("raw", **{"hostname": f"vhost:{vhost}", **fields})
        self.write(self.login_frames() + AMQP_HEADER + p.frame(0, request))
        assert self.read_login() == p.SASL_OK
        assert self.read_bytes(8) == AMQP_HEADER
        self.opened = self.expect(p.Open)
        return self

    def begin(self, incoming_window=UINT_MAX >> 1, channel=0):
        self.incoming_window = incoming_window
        self.send(p.Begin(None, self.next_outgoing_id, incoming_window, UINT_MAX), channel=channel)
        self.begun = self.expect(p.Begin)
        return self

    def attach(self, role, source=None, target=None, **fields):
        """Attach a link, and return its handle. `attached` is then the broker's answer."""
        handle, self._next_handle = self._next_handle, self._next_handle + 1
        fields = {"name": f"link-{handle}", "source": source, "target": target, **fields}
        self.send(p.Attach(handle=handle, role=role, **fields))
        self.attached = self.expect(p.Attach)
        return handle

    def sender(self, address, **fields):
        """Attach a link to an address. `granted` is then the flow with its first credit."""
        fields = {"initial_delivery_count": 0, **fields}
        handle = self.attach(p.SENDER, p.Source(), p.Target(address), **fields)
        self.granted = self.expect_flow(handle)
        return handle

    def receiver(self, address, credit=0, **fields):
        handle = self.attach(p.RECEIVER, p.Source(address), p.Target(), **fields)
        if credit:
            self.flow(handle, 0, credit)
        return handle

    def detach(self, handle):
        self.send(p.Detach(handle, closed=True))
        return self.expect(p.Detach)

    # Flow control

    def flow(self, handle=None, delivery_count=None, credit=None, **fields):
        session = self.next_incoming_id, self.incoming_window, self.next_outgoing_id, UINT_MAX
        self.send(p.Flow(*session, handle, delivery_count, credit, **fields))

    def expect_flow(self, handle=None):
        """Return the next flow of a link, or of the session alone, but for news of activity."""
        while (flow := self.expect(p.Flow)).handle != handle or flow.properties:
            self.skipped.append(flow)
        return flow

    def echo(self, handle=None):
        """Ask for a flow and return it. This fails if a transfer or an outcome comes first."""
        self.flow(handle, echo=True)
        return self.expect_flow(handle)

    def echo_with_window(self, size):
        """Ask for the session's flow, and leave it that much of a window meanwhile."""
        self.send(p.Flow(self.next_incoming_id, size, self.next_outgoing_id, UINT_MAX, echo=True))
        return self.expect_flow()

    def drain(self, handle, delivery_count, credit):
        """Drain a link. Return the deliveries, and the flow that follows them."""
        self.flow(handle, delivery_count, credit, drain=True)
        deliveries = []
        while True:
            answer = self.expect((p.Transfer, p.Flow))
            if isinstance(answer, p.Transfer):
                deliveries.append(self._rest_of(answer))
            elif answer.drain:
                return deliveries, answer
            else:
                self.skipped.append(answer)

    # Messages

    def transfer_frames(self, handle, payload, piece_bytes=100_000, **fields):
        """Return the frames of the next delivery."""
        delivery_id = self.next_delivery_id
        self.next_delivery_id = (delivery_id + 1) & UINT_MAX
        frames = []
        for at in range(0, len(payload) or 1, piece_bytes):
            more = at + piece_bytes < len(payload)
            transfer = p.Transfer(handle, more=more)
            if not at:
                transfer = p.Transfer(
                    handle, delivery_id, b"%d" % delivery_id, 0, more=more, **fields
                )
            frames.append(p.frame(0, transfer, payload[at : at + piece_bytes]))
        self.next_outgoing_id = (self.next_outgoing_id + len(frames)) & UINT_MAX
        return frames

    def transfer(self, handle, payload, **options):
        self.write(b"".join(self.transfer_frames(handle, payload, **options)))

    def publish(self, handle, payload, **options):
        """Send a message, and return its outcome."""
        self.transfer(handle, payload, **options)
        return self.expect(p.Disposition).state

    def receive(self):
        return self._rest_of(self.expect(p.Transfer))

    def _rest_of(self, transfer):
        pieces, last = [self.payload], transfer
        while last.more:
            last = self.expect(p.Transfer)
            pieces.append(self.payload)
        return Delivery(transfer, b"".join(pieces), len(pieces))

    def settle(self, first, state=p.Accepted(), last=None, settled=True):  # noqa: B008
        self.send(p.Disposition(p.RECEIVER, first, last, settled, state))

    # Transactions

    def declare(self):
        """Attach a link to the coordinator, and return the state for a new transaction's work."""
        self._coordinator = self.attach(
            p.SENDER, p.Source(), p.Coordinator(), initial_delivery_count=0
        )
        self.send_to_coordinator(p.Declare())
        return p.TransactionalState(self.expect(p.Disposition).state.txn_id, p.Accepted())

    def send_to_coordinator(self, request):
        self.transfer(self._coordinator, b"\x00\x53\x77" + p.encode(request))

    def discharge(self, state, fail=False):
        """Commit or roll back. Return the condition of the error, or None."""
        self.send_to_coordinator(p.Discharge(state.txn_id, fail))
        outcome = self.expect(p.Disposition).state
        return None if outcome == p.Accepted() else outcome.error.condition
