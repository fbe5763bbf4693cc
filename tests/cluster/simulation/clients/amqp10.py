"""AMQP 1.0 clients, which record the same history as those of 0-9-1.

Their connection takes and gives pika's methods. A prefetch becomes link credit that each
settlement tops up, and a `basic.get` becomes a drain of one credit.
"""

from urllib.parse import quote

from pika import spec

from leveret.message.amqp10 import codes, values
from leveret.message.amqp10.types import Described, UByte, UInt
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.frames import AMQP_HEADER, SASL_HEADER, UINT_MAX
from tests.cluster.simulation.clients.connection import Connection
from tests.cluster.simulation.clients.consumer import Consumer
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.history import require
from tests.protocols.amqp10.raw import Delivery, queue_address

_WINDOW = 1 << 30
_PIECE_BYTES = 200
_REPLY_CODES = {
    errors.CONNECTION_FORCED: 320,
    errors.NOT_FOUND: 404,
    errors.RESOURCE_DELETED: 404,
    errors.PRECONDITION_FAILED: 406,
    errors.RESOURCE_LIMIT_EXCEEDED: 506,
    errors.INTERNAL_ERROR: 541,
}


class Amqp10Connection(Connection):
    """One session with one link, whose handle is 0."""

    protocol = "amqp10"
    handshake = b"".join(
        [
            SASL_HEADER,
            p.frame(0, p.SaslInit("PLAIN", b"\0guest\0guest")),
            AMQP_HEADER,
            p.frame(0, p.Open("simulation", max_frame_size=512)),
            p.frame(0, p.Begin(None, 0, _WINDOW, _WINDOW)),
        ]
    )

    def __init__(self, *arguments, **options):
        self._published = self._prefetch = 0
        self._is_attached = self._is_polling = False
        self._delivery_count = self._limit = 0  # The limit is the count at which credit ends.
        self._payload, self._got = b"", None
        super().__init__(*arguments, **options)

    def send(self, method):
        self._require_open()
        match method:
            case spec.Confirm.Select():
                self._send(p.Attach("out", 0, p.SENDER, target=p.Target()))
            case spec.Basic.Consume():
                self._attach(method.queue, method.no_ack, method.arguments.get("x-priority"))
                self._grant(self._prefetch or _WINDOW)
            case spec.Basic.Get():
                if not self._is_attached:
                    self._attach(method.queue, method.no_ack, None)
                self._is_polling, self._got = True, None
                self._grant(1, drain=True)
            case spec.Basic.Ack():
                self._settle(method, p.Accepted())
            case spec.Basic.Nack():
                self._settle(method, p.Released() if method.requeue else p.Rejected())
            case spec.Basic.Reject():
                self._settle(method, p.Modified(True, not method.requeue))
            case spec.Channel.Close():
                self._send(p.Detach(0, closed=True) if self._is_attached else p.End())

    def call(self, method):
        if not isinstance(method, spec.Basic.Qos):
            return super().call(method)
        self._prefetch = method.prefetch_count
        return None

    def publish(self, exchange, routing_key, properties, body):
        self._require_open()
        key = quote(routing_key, safe="")
        to = f"/exchanges/{quote(exchange, safe='')}/{key}" if exchange else f"/queues/{key}"
        priority = None if properties.priority is None else UByte(properties.priority)
        ttl = None if properties.expiration is None else UInt(properties.expiration)
        sections = [
            values.composite(codes.HEADER, properties.delivery_mode == 2, priority, ttl),
            values.composite(codes.PROPERTIES, None, None, to),
            Described(codes.APPLICATION_PROPERTIES, properties.headers),
            Described(codes.DATA, body),
        ]
        payload = b"".join(map(values.encode, sections))
        for at in range(0, len(payload), _PIECE_BYTES):
            transfer = p.Transfer(0, self._published, b"", 0, more=at + _PIECE_BYTES < len(payload))
            self._send(transfer, payload[at : at + _PIECE_BYTES])
        self._published += 1

    def feed(self, data):
        self._input += data
        while len(self._input) >= 8:
            is_header = self._input.startswith(b"AMQP")
            size = 8 if is_header else int.from_bytes(self._input[:4])
            if size > len(self._input):
                break
            frame, self._input = self._input[:size], self._input[size:]
            if size > 8:
                performative, at = p.decode(frame, 8)
                self._on_performative(performative, frame[at:])

    def _send(self, performative, payload=b""):
        self.socket.send(p.frame(0, performative, payload))

    def _attach(self, queue, is_settled, priority):
        source, mode = p.Source(queue_address(queue)), p.SETTLED if is_settled else p.UNSETTLED
        properties = None if priority is None else {"rabbitmq:priority": priority}
        self._send(p.Attach("in", 0, p.RECEIVER, mode, source=source, properties=properties))
        self._is_attached, self._prefetch = True, 0 if is_settled else self._prefetch

    def _grant(self, more, *, drain=False):
        self._limit += more
        link = 0, self._delivery_count, self._limit - self._delivery_count
        self._send(p.Flow(None, _WINDOW, 0, UINT_MAX, *link, drain=drain))

    def _settle(self, method, state):
        self._send(p.Disposition(p.RECEIVER, method.delivery_tag - 1, None, True, state))
        if self._prefetch:
            self._grant(1)

    def _on_performative(self, performative, payload):
        match performative:
            case p.Attach(source=p.Source()) | p.Attach(target=p.Target()) if not self._is_polling:
                self._on_reply(performative)
            case p.Transfer():
                self._payload += payload
                if not performative.more:
                    self._on_delivery(Delivery(performative, self._payload))
            case p.Flow(drain=True):
                is_exact = (performative.delivery_count, performative.link_credit) == (
                    self._limit,
                    0,
                )
                require(is_exact, "{} ended its drain with {}", self.name, performative)
                self._delivery_count = self._limit
                self._on_reply(self._got or spec.Basic.GetEmpty())
            case p.Disposition():
                is_refused = isinstance(performative.state, p.Rejected)
                for number in range(performative.first, performative.last + 1):
                    answer = spec.Basic.Nack if is_refused else spec.Basic.Ack
                    self.on_event(answer(number + 1), None, None)
            case p.Detach(error=None) | p.End(error=None):
                self._on_reply(performative)
            case p.Detach(error=error) | p.End(error=error) | p.Close(error=error):
                is_down = error.description.endswith("is down")
                code = 404 if is_down else _REPLY_CODES.get(error.condition, 500)
                self.end(code, f"{error.condition} {error.description}")
                self.socket.hang_up()

    def _on_delivery(self, delivery):
        self._payload = b""
        self._delivery_count += 1
        require(self._delivery_count <= self._limit, "{} got more than its credit", self.name)
        self._world.reached["AMQP 1.0 deliveries"] += 1
        self._got = spec.Basic.Deliver("tag", delivery.id + 1, not delivery.history[0])
        headers = delivery.annotations | delivery.section(codes.APPLICATION_PROPERTIES, {})
        headers["x-delivery-count"] = headers.get("x-acquired-count", 0)  # As 0-9-1 counts.
        self.on_event(self._got, spec.BasicProperties(headers=headers), delivery.body)


class Amqp10Publisher(Publisher):
    """Publishes to the anonymous target."""

    connection_class = Amqp10Connection


class Amqp10Consumer(Consumer):
    """Has no transactions or selector, and no cancel that would keep its deliveries."""

    connection_class = Amqp10Connection
    is_plain = True
