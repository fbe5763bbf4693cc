"""Plays the sweep's cases in batches, while every protocol reads what they publish."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from random import Random
from struct import pack
from urllib.parse import urlsplit

from pika import spec

from leveret.protocols.amqp10 import performatives as p
from tests.management.client import Api
from tests.protocols.amqp10.raw import message
from tests.protocols.stomp.client import frame as stomp_frame
from tests.protocols.stream import client as stream
from tests.protocols.sweep import amqp10_cases as amqp10
from tests.protocols.sweep import stream_cases
from tests.support.process import BrokerProcess
from tests.support.waiting import DEADLINE_S
from tests.support.wire import method_frame

_BATCH = 100
_LAST = b"the-last-one"
_FAULTS = (b"see the broker's log", b"internal error")
_QUEUES = {
    "amqp091": {"x-max-priority": 5},
    "amqp10": {"x-queue-type": "quorum"},
    "stomp": {},
    "http": {},
    "features": {"x-message-deduplication": True, "x-message-groups": True},
    "filtered": {"x-admit-sql-filter": "a + 1 > 2 OR p.subject LIKE 's%' OR p.message_id = 1"},
    "stream": {"x-queue-type": "stream"},
    "dying": {
        "x-message-ttl": 0,
        "x-dead-letter-exchange": "amq.topic",
        "x-dead-letter-routing-key": "sweep.dead",
    },
}
_LISTS = ("connections", "channels", "consumers", "queues", "exchanges", "bindings", "definitions")


def new_broker(data_dir):
    ports = {"stream_port": 0, "stomp_port": 0, "mqtt_port": 0}
    return BrokerProcess(data_dir, password_hashing="sha256", **ports)


def batches(seed, share):
    """Yield that share of all cases, as pairs of a method of `Sweep` and some cases for it."""
    random = Random(seed)
    for play, cases in (
        (Sweep.converse_in_stream, stream_cases.conversations()),
        (Sweep.publish, amqp10.messages()),
        (Sweep.converse_in_amqp10, amqp10.conversations()),
    ):
        chosen = [case for case in cases if random.random() < share]
        yield from ((play, chosen[at : at + _BATCH]) for at in range(0, len(chosen), _BATCH))


class Sweep(ExitStack):
    """One batch, in a virtual host that is new. It fails if any answer tells of a fault."""

    def __init__(self, broker):
        super().__init__()
        self._broker, self._api = broker, Api(broker.http_url)
        self._ports = {
            scheme: urlsplit(broker.listener(scheme)).port
            for scheme in ("amqp", "stomp", "mqtt", "stream")
        }
        self._api.delete("vhosts/%2F")
        self._api.put("vhosts/%2F")
        self._api.put("permissions/%2F/guest", configure=".*", write=".*", read=".*")
        for name, arguments in _QUEUES.items():
            self._api.put(f"queues/%2F/{name}", durable=True, arguments=arguments)
            key = "sweep.in" if name == "dying" else "sweep.*"
            self._api.post(f"bindings/%2F/e/amq.topic/q/{name}", routing_key=key)

    def converse_in_amqp10(self, cases):
        self._converse_in_amqp10([case(b"%08d" % number) for number, case in enumerate(cases)])

    def converse_in_stream(self, cases):
        self._converse_in_stream([case(b"%08d" % number) for number, case in enumerate(cases)])
        self.publish([])

    def publish(self, cases):
        messages = [case() for case in cases]
        readers = self._start_readers()
        with ThreadPoolExecutor(len(readers)) as threads:
            readings = [threads.submit(_read_to_the_last, *reader) for reader in readers]
            self._converse_in_stream([stream_cases.publishing(messages)])
            for some in (messages, [message(_LAST)]):
                opening = amqp10.SESSION + amqp10.sender(amqp10.ENTRANCE)
                self._converse_in_amqp10([opening + amqp10.transfer(each) for each in some])
            for reading in readings:
                reading.result()
        for name in ("http", "stream"):
            options = {"count": 4 * _BATCH, "ackmode": "ack_requeue_true", "encoding": "auto"}
            status = self._api.status("POST", f"queues/%2F/{name}/get", options | {"truncate": 99})
            assert status == 200 or (name == "stream" and status < 500), status

    def _converse_in_amqp10(self, scripts):
        last = amqp10.sender("/management", 99, _LAST.decode())
        peers = [self._connect("amqp", script + last) for script in scripts]
        end, close = b"\x00\x53\x17", b"\x00\x53\x18"
        answers = [_read_until(peer, _LAST, b"\0\0\0" + end[1:], close) for peer in peers]
        self._show_all()
        for peer, answer in zip(peers, answers, strict=True):
            _send(peer, p.frame(0, p.Close()))
            if close not in answer:
                _read_until(peer, close)
            peer.close()

    def _converse_in_stream(self, scripts):
        last = stream.frame(stream.Key.METADATA, b"last" + stream.listed([stream.text(_LAST)]))
        peers = [self._connect("stream", script + last) for script in scripts]
        for peer in peers:
            _read_until(peer, _LAST, pack(">HHI", stream.Key.CLOSE, 1, 1))
        self._show_all()

    def _show_all(self):
        for path in _LISTS:
            self._api.get(path)

    def _start_readers(self):
        """Return a socket for each protocol, and how often the last message will reach it."""
        from_first = {"x-stream-offset": "first"}
        login = spec.Connection.StartOk({}, "PLAIN", "\0guest\0guest")
        opening = [login, spec.Connection.TuneOk(8, 131_072, 0), spec.Connection.Open()]
        consuming = [
            spec.Channel.Open(),
            spec.Basic.Qos(prefetch_count=65535),
            spec.Basic.Consume(queue="amqp091", no_ack=True),
            spec.Basic.Consume(queue="stream", arguments=from_first),
        ]
        amqp091 = b"AMQP\0\0\x09\x01" + b"".join(
            [*[method_frame(0, m) for m in opening], *[method_frame(1, m) for m in consuming]]
        )
        links = amqp10.receiver("amqp10") + amqp10.receiver("/queues/stream", 2, "stream")
        stomp = stomp_frame("CONNECT", login="guest", passcode="guest", **{"accept-version": "1.2"})
        stomp += stomp_frame("SUBSCRIBE", id="s", destination="/amq/queue/stomp")
        connect = stream.text("MQTT") + b"\x05\xc2\0\0\0" + stream.text("guest") * 3
        subscribe = b"\0\x01\0" + stream.text("sweep/+") + b"\0"
        mqtt = bytes([0x10, len(connect)]) + connect + bytes([0x82, len(subscribe)]) + subscribe
        reading = b"\0\0\0\x01\0" + stream.text("stream") + stream.FIRST + b"\x7f\xff"
        chunks = stream_cases.OPENING + stream.frame(stream.Key.SUBSCRIBE, reading)
        readers = [
            (self._connect("amqp", amqp091), 4),
            (self._connect("amqp", amqp10.SESSION + links), 4),
            (self._connect("stomp", stomp), 2),
            (self._connect("stream", chunks), 2),
            (self._connect("mqtt", mqtt), 2),
        ]
        _read_until(readers[1][0], b"/queues/stream")
        _read_until(readers[-1][0], b"\x90\x04\0\x01")  # Only these two would miss a message.
        return readers

    def _connect(self, scheme, script):
        peer = socket.create_connection(("127.0.0.1", self._ports[scheme]), DEADLINE_S)
        _send(self.enter_context(peer), script)
        return peer


def _send(peer, data):
    with suppress(ConnectionError):
        peer.sendall(data)


def _read_until(peer, *endings):
    """Return a socket's input up to one of the endings, or else up to its end."""
    received = b""
    with suppress(ConnectionError):
        while not any(ending in received for ending in endings) and (data := peer.recv(1 << 20)):
            received += data
    _require_no_fault(received)
    return received


def _read_to_the_last(peer, count):
    tail = b""
    while count > 0:
        data = peer.recv(1 << 20)
        assert data, "the broker has dropped a reader"
        count -= (tail[1 - len(_LAST) :] + data).count(_LAST)
        _require_no_fault(tail + data)
        tail = (tail + data)[-100:]


def _require_no_fault(received):
    assert not any(fault in received for fault in _FAULTS), received[-500:]
