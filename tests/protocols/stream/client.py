"""A raw client of the stream protocol, which shares no code with the broker's."""

import gzip
import io
import socket
import zlib
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from struct import calcsize, pack, unpack
from urllib.parse import urlsplit

from tests.support.waiting import DEADLINE_S

Key = IntEnum(
    "Key",
    "DECLARE_PUBLISHER PUBLISH CONFIRM PUBLISH_ERROR QUERY_SEQUENCE DELETE_PUBLISHER SUBSCRIBE"
    " DELIVER CREDIT STORE_OFFSET QUERY_OFFSET UNSUBSCRIBE CREATE DELETE METADATA METADATA_UPDATE"
    " PEER_PROPERTIES SASL_HANDSHAKE AUTHENTICATE TUNE OPEN CLOSE HEARTBEAT ROUTE PARTITIONS"
    " CONSUMER_UPDATE VERSIONS STATS CREATE_SUPER DELETE_SUPER RESOLVE",
)
RESPONSE = 0x8000
OK, NO_STREAM, ID_IN_USE, NO_SUBSCRIPTION, EXISTS, NOT_AVAILABLE = range(1, 7)
NO_VHOST, UNKNOWN_FRAME, TOO_LARGE, _, REFUSED, PRECONDITION, NO_PUBLISHER, NO_OFFSET = range(
    12, 20
)
NO_START, FIRST, LAST, NEXT = (pack(">H", kind) for kind in range(4))
NO_LEADER = 0xFFFF


def at_offset(offset):
    return pack(">HQ", 4, offset)


def at_time(time_ms):
    return pack(">Hq", 5, time_ms)


def text(value):
    data = value if isinstance(value, bytes) else value.encode()
    return pack(">H", len(data)) + data


def listed(items):
    return pack(">I", len(items)) + b"".join(items)


def pairs(values):
    return listed([text(name) + text(str(value)) for name, value in (values or {}).items()])


def frame(key, content=b"", version=1):
    return pack(">IHH", 4 + len(content), key, version) + content


def entry(message):
    return pack(">I", len(message)) + message


def sub_entry(messages, codec=0, count=None, unpacked_bytes=None):
    plain = b"".join(map(entry, messages))
    data = gzip.compress(plain) if codec == 1 else plain
    count = len(messages) if count is None else count
    return pack(">BHII", 0x80 | codec << 4, count, unpacked_bytes or len(plain), len(data)) + data


def publish_frame(publisher, entries, first_id=0, filter_value=None):
    between = b"" if filter_value is None else text(filter_value)
    items = [pack(">Q", id) + between + each for id, each in enumerate(entries, first_id)]
    return frame(Key.PUBLISH, bytes([publisher]) + listed(items), 2 if between else 1)


class Reading(io.BytesIO):
    """The fields of a frame."""

    def take(self, layout):
        values = unpack(f">{layout}", self.read(calcsize(f">{layout}")))
        return values if len(values) > 1 else values[0]

    def text(self):
        return self.read(self.take("H")).decode()

    def array(self, read):
        return [read() for _ in range(self.take("I"))]

    def pairs(self):
        return dict(self.array(lambda: (self.text(), self.text())))


@dataclass
class Chunk:
    offset: int
    timestamp: int
    messages: list
    size: int


def read_chunk(fields):
    """Read and check a chunk, to the end of `fields`."""
    magic, kind, entries, records, timestamp, _, offset, crc, size, *_ = fields.take("BBHIqQQIIII")
    data = fields.read()
    assert (magic, kind, size, crc) == (0x50, 0, len(data), zlib.crc32(data))
    body, messages = Reading(data), []
    for _ in range(entries):
        if data[body.tell()] & 0x80:
            flags, count, _, packed = body.take("BHII")
            batch = body.read(packed)
            inner = Reading(gzip.decompress(batch) if flags >> 4 & 7 == 1 else batch)
            messages += [inner.read(inner.take("I")) for _ in range(count)]
        else:
            messages.append(body.read(body.take("I")))
    assert (len(messages), body.read()) == (records, b"")
    return Chunk(offset, timestamp, messages, 48 + size)


def port_of(broker, scheme="stream"):
    return urlsplit(broker.listener(scheme)).port


class StreamClient:
    """Frames that are not asked for yet wait in `pending`, each as its key and its fields."""

    def __init__(self, port, tls=None, host="127.0.0.1"):
        self.socket = socket.create_connection((host, port), DEADLINE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self._input = self.socket.makefile("rb")
        self._begin()

    def _begin(self):
        self.pending = []
        self._ids = count(1)

    def close(self):
        self._input.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def read(self, size):
        return self._input.read(size)

    def next_frame(self):
        """Return the next frame's key and fields, or None at the end of the input."""
        if not (size := self.read(4)):
            return None
        fields = Reading(self.read(int.from_bytes(size)))
        key, fields.version = fields.take("HH")
        return key, fields

    def expect(self, key):
        while not (found := [each for each in self.pending if each[0] == key]):
            received = self.next_frame()
            assert received, f"the connection ended before a frame with the key {key:#x}"
            self.pending.append(received)
        self.pending.remove(found[0])
        return found[0][1]

    def ask(self, key, content=b""):
        """Make a request, and return the fields of its response after the correlation id."""
        id = next(self._ids)
        self.send(frame(key, pack(">I", id) + content))
        fields = self.expect(RESPONSE | key)
        assert fields.take("I") == id
        return fields

    def call(self, key, content=b""):
        return self.ask(key, content).take("H")

    def unasked(self):
        """Return the keys of the frames that precede the responses to two more requests."""
        for _ in range(2):
            self.ask(Key.METADATA, listed([]))
        return [key for key, _ in self.pending]

    # The handshake

    def greet(self, **properties):
        answer = self.ask(Key.PEER_PROPERTIES, pairs(properties))
        assert answer.take("H") == OK
        self.server_properties = answer.pairs()
        answer = self.ask(Key.SASL_HANDSHAKE)
        assert answer.take("H") == OK
        self.mechanisms = answer.array(answer.text)
        return self

    def authenticate(self, user="guest", password="guest", mechanism="PLAIN"):
        return self.call(
            Key.AUTHENTICATE, text(mechanism) + entry(f"\0{user}\0{password}".encode())
        )

    def tune_and_open(self, vhost="/", frame_max=None, heartbeat=0, tune_key=Key.TUNE):
        self.offered = self.expect(Key.TUNE).take("II")
        frame_max = self.offered[0] if frame_max is None else frame_max
        self.send(frame(tune_key, pack(">II", frame_max, heartbeat)))
        answer = self.ask(Key.OPEN, text(vhost))
        if (code := answer.take("H")) == OK:
            advertised = answer.pairs()
            self.advertised = advertised["advertised_host"], int(advertised["advertised_port"])
        return code

    def log_in(self, user="guest", password="guest", vhost="/", **tuning):
        assert self.greet().authenticate(user, password) == OK
        assert self.tune_and_open(vhost, **tuning) == OK
        return self

    # Commands

    def create(self, stream, arguments=None):
        return self.call(Key.CREATE, text(stream) + pairs(arguments))

    def delete(self, stream):
        return self.call(Key.DELETE, text(stream))

    def create_super(self, name, keys):
        partitions = listed([text(f"{name}-{key}") for key in keys])
        content = text(name) + partitions + listed([*map(text, keys)]) + pairs({})
        return self.call(Key.CREATE_SUPER, content)

    def names(self, key, *arguments):
        answer = self.ask(key, b"".join(map(text, arguments)))
        return answer.take("H"), answer.array(answer.text)

    def metadata(self, *streams):
        """Return each stream's code, the address of its leader, and those of its replicas."""
        answer = self.ask(Key.METADATA, listed([*map(text, streams)]))
        brokers = dict(answer.array(lambda: (answer.take("H"), (answer.text(), answer.take("I")))))

        def read():
            name, (code, leader) = answer.text(), answer.take("HH")
            replicas = answer.array(lambda: brokers[answer.take("H")])
            return name, (code, None if leader == NO_LEADER else brokers[leader], sorted(replicas))

        return dict(answer.array(read))

    def stats(self, stream):
        answer = self.ask(Key.STATS, text(stream))
        return answer.take("H"), dict(answer.array(lambda: (answer.text(), answer.take("q"))))

    def declare(self, stream, reference="", publisher=0):
        return self.call(Key.DECLARE_PUBLISHER, bytes([publisher]) + text(reference) + text(stream))

    def confirms(self, count):
        ids = []
        while len(ids) < count:
            fields = self.expect(Key.CONFIRM)
            fields.take("B")
            ids += fields.array(lambda fields=fields: fields.take("Q"))
        return ids

    def errors(self):
        fields = self.expect(Key.PUBLISH_ERROR)
        fields.take("B")
        return dict(fields.array(lambda: fields.take("QH")))

    def publish(self, *messages, publisher=0, **more):
        """Publish in one frame, and wait for the confirms."""
        self.send(publish_frame(publisher, [*map(entry, messages)], **more))
        return self.confirms(len(messages))

    def query(self, key, reference, stream):
        return self.ask(key, text(reference) + text(stream)).take("HQ")

    def store_offset(self, reference, stream, offset):
        self.send(frame(Key.STORE_OFFSET, text(reference) + text(stream) + pack(">Q", offset)))

    def subscribe(self, stream, start=FIRST, credit=1000, properties=None, id=0):
        content = bytes([id]) + text(stream) + start + pack(">H", credit) + pairs(properties)
        return self.call(Key.SUBSCRIBE, content)

    def credit(self, credit, id=0):
        self.send(frame(Key.CREDIT, pack(">BH", id, credit)))

    def chunk(self):
        fields = self.expect(Key.DELIVER)
        fields.take("B")
        self.committed_chunk = fields.take("Q") if fields.version == 2 else None
        return read_chunk(fields)

    def receive(self, count):
        """Return at least that many messages, by offset."""
        messages = {}
        while len(messages) < count:
            chunk = self.chunk()
            assert not messages or chunk.offset > max(messages)
            messages.update(enumerate(chunk.messages, chunk.offset))
        return messages

    def consumer_update(self):
        """Return the next ConsumerUpdate's correlation id, and whether it activates."""
        correlation_id, _, is_active = self.expect(Key.CONSUMER_UPDATE).take("IB?")
        return correlation_id, is_active

    def answer_update(self, correlation_id, start=NO_START):
        self.send(frame(RESPONSE | Key.CONSUMER_UPDATE, pack(">IH", correlation_id, OK) + start))

    def activate(self, start=NO_START):
        correlation_id, is_active = self.consumer_update()
        assert is_active
        self.answer_update(correlation_id, start)

    def metadata_update(self):
        fields = self.expect(Key.METADATA_UPDATE)
        return fields.take("H"), fields.text()

    def close_code(self):
        return self.expect(Key.CLOSE).take("IH")[1]
