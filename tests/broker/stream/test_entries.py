"""What stream clients publish, and what operators ask, on a broker that the test steps."""

import gzip
import struct

import cramjam
import pytest

from leveret.broker.errors import RefusalError
from leveret.broker.session import queue_operations, stream_operations, super_streams
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import ACK, DeliverySink
from leveret.broker.stream.compression import UNPACKED_BYTES_MAX
from leveret.broker.stream.start import TIMESTAMP, Start
from leveret.broker.stream.stream import stream_of
from leveret.message.properties import Properties
from leveret.message.table import decode_value, encode_table
from leveret.storage.stream.tracking import NAMES_MAX
from tests.broker.stream.reading import STREAM, TRACKING

PACKERS = {
    "none": (0, bytes),
    "gzip": (1, gzip.compress),
    "framed snappy": (2, cramjam.snappy.compress),
    "raw snappy": (2, cramjam.snappy.compress_raw),
    "lz4": (3, cramjam.lz4.compress),
    "zstd": (4, cramjam.zstd.compress),
}


def entry(record):
    return struct.pack(">I", len(record)) + record


def message(body):
    return entry(b"\x00\x53\x75\xb0" + entry(body))


def batch(codec, packed, count, size):
    return struct.pack(">BHII", 0x80 | codec << 4, count, size, len(packed)) + bytes(packed)


class Sink(DeliverySink):
    def __init__(self):
        self.got = []  # Offsets, each with its body.
        self.headers = []

    def deliver(self, subscription, tag, message, redelivered):
        fields = Properties(message.properties).headers()
        self.headers.append({name: decode_value(value) for name, value in fields.items()})
        self.got.append((self.headers[-1]["x-stream-offset"], message.body))

    def on_consumer_cancelled(self, subscription):
        self.got.append("cancelled")

    def fail(self, refusal):
        raise refusal


class Rig:
    def __init__(self, node):
        self.node = node
        self.client = Client(node.broker.vhosts["/"], node.broker.users.local_operator)
        declared = queue_operations.declare_queue(
            self.client, "log", durable=True, arguments=encode_table(STREAM)
        )
        self.stream = stream_of(self.run(declared))

    def run(self, coroutine):
        return self.result(self.node.host.scheduler.spawn(coroutine))

    def result(self, future):
        self.node.host.settle()
        return future.result()

    def append(self, *entries, publisher="", first_id=0, values=None):
        data = b""
        for number, each in enumerate(entries):
            data += struct.pack(">Q", first_id + number)
            data += struct.pack(">h", len(values[number])) + values[number] if values else b""
            data += each
        self.result(self.stream.leader.append(publisher, data, 0, len(entries), bool(values)))

    def read(self, start="first", arguments=None, prefetch=100):
        sink = Sink()
        sink.session = Session(self.client, sink, 1)
        sink.session.set_prefetch(prefetch)
        table = encode_table({"x-stream-offset": start} | (arguments or {}))
        self.run(sink.session.subscribe("log", "reader", arguments=table))
        return sink


@pytest.fixture
def rig(node):
    return Rig(node)


@pytest.mark.parametrize("packer", PACKERS)
def test_a_batch_is_unpacked_and_each_record_has_an_offset(rig, packer):
    codec, pack = PACKERS[packer]
    records = message(b"b") + message(b"c") + message(b"d")
    rig.append(message(b"a"), batch(codec, pack(records), 3, len(records)), message(b"e"))
    expected = list(enumerate([b"a", b"b", b"c", b"d", b"e"]))
    assert rig.read().got == expected
    assert rig.read(2).got == expected[2:]
    assert rig.read(4).got == expected[4:]


@pytest.mark.parametrize(
    ("codec", "packed", "size", "cause"),
    [
        (1, b"not gzip", 10, "cannot be unpacked"),
        (4, b"not zstd", 10, "cannot be unpacked"),
        (7, b"", 10, "unknown code"),
        (1, gzip.compress(bytes(1000), mtime=0), 10, "more than the 10 bytes"),
        (4, bytes(cramjam.zstd.compress(bytes(1000))), 10, "cannot be unpacked"),
        (3, b"", UNPACKED_BYTES_MAX + 1, "the limit is"),
        (0, entry(b"only one"), 12, "fewer whole messages"),
    ],
    ids=range(7),
)
def test_a_bad_batch_is_one_message_that_names_the_cause(rig, codec, packed, size, cause):
    rig.append(batch(codec, packed, 2, size), message(b"after"))
    sink = rig.read()
    assert sink.got == [(1, packed), (2, b"after")]
    assert cause in sink.headers[0]["x-stream-unreadable"]
    assert "x-stream-unreadable" not in sink.headers[1]


def test_an_entry_that_is_not_amqp_is_a_plain_body(rig):
    rig.append(entry(b"plain text"), entry(b""), message(b"fine"))
    assert rig.read().got == [(0, b"plain text"), (1, b""), (2, b"fine")]


def test_a_filter_is_exact_for_values_that_are_not_in_the_message(rig):
    rig.append(*map(message, [b"0", b"1", b"2"]), values=[b"red", b"blue", b""])
    assert rig.read(arguments={"x-stream-filter": "blue"}).got == [(1, b"1")]


def test_a_named_publishers_duplicates_are_dropped_until_its_name_is_deleted(rig):
    top = (1 << 64) - 3
    rig.append(message(b"a"), message(b"b"), publisher="p", first_id=top)
    rig.append(message(b"b"), message(b"c"), publisher="p", first_id=top + 1)
    assert rig.result(rig.stream.leader.publisher_sequence("p")) == top + 2
    assert rig.run(stream_operations.delete_publisher(rig.client, rig.stream, "p"))
    rig.append(message(b"d"), publisher="p")
    assert rig.read().got == list(enumerate([b"a", b"b", b"c", b"d"]))


def test_a_truncation_is_exact_by_offset_and_by_time(rig):
    rig.append(*map(message, [b"0", b"1", b"2"]))
    rig.node.host.advance(5000)
    later = Start(TIMESTAMP, rig.node.host.scheduler.wall_ms())
    rig.append(message(b"3"))
    before = rig.run(stream_operations.locate(rig.stream, later))
    assert (before, rig.run(stream_operations.count_between(rig.stream, 0, before))) == (3, 3)
    assert rig.run(stream_operations.truncate(rig.client, rig.stream, 1)) == 1
    assert rig.read().got == [(1, b"1"), (2, b"2"), (3, b"3")]
    assert rig.run(stream_operations.truncate(rig.client, rig.stream, before)) == 2
    rig.node.restart()
    assert Rig(rig.node).read().got == [(3, b"3")]


def test_lag_is_exact_for_a_reader_and_for_its_stored_offset(rig):
    def stored():
        status = rig.result(rig.stream.leader.status())
        offsets = rig.result(rig.stream.leader.tracking()).offsets
        return [(name, offset, status.lag_after(offset)) for name, offset in offsets.items()]

    rig.append(*[message(b"")] * 10)
    sink = rig.read(arguments=TRACKING, prefetch=3)
    sink.session.settle(2, ACK, multiple=True)
    rig.node.host.settle()
    assert stored() == [("reader", 1, 8)]
    assert [(reader.name, reader.lag()) for reader in rig.stream.readers] == [("reader", 5)]
    rig.result(sink.session.close())
    rig.run(stream_operations.set_offset(rig.client, rig.stream, "reader", -1))
    assert stored() == [("reader", -1, 10)]
    assert rig.run(stream_operations.delete_offset(rig.client, rig.stream, "reader"))
    assert (stored(), rig.stream.readers) == ([], {})


def test_the_names_of_a_stream_are_limited(rig):
    for number in range(NAMES_MAX):
        rig.stream.leader.store_offset(str(number), 0)
    with pytest.raises(RefusalError, match="may remember 10000 stored offsets"):
        rig.read(arguments=TRACKING)
    assert rig.read(arguments={"x-single-active-consumer": True}).got == ["cancelled"]


def test_a_reader_that_has_had_to_let_go_of_its_chunk_loses_nothing(rig):
    rig.append(*[message(b"%d" % number) for number in range(5)])
    sink = rig.read(prefetch=2)
    for tag in (2, 4):
        next(iter(rig.stream.readers)).release_buffer()
        sink.session.settle(tag, ACK, multiple=True)
        rig.node.host.settle()
    assert [offset for offset, _ in sink.got] == list(range(5))


def test_a_super_stream_keeps_the_order_of_its_partitions_and_goes_with_them(rig):
    client, vhost, names = rig.client, rig.client.vhost, ["s-z", "s-a", "s-m"]
    rig.run(super_streams.create_super_stream(client, "s", names, ["z", "a", "m"]))
    assert [queue.name for queue in super_streams.partitions(vhost, "s")] == names
    assert [queue.name for queue in super_streams.route(vhost, "s", "a")] == ["s-a"]
    with pytest.raises(RefusalError, match="exists already"):
        rig.run(super_streams.create_super_stream(client, "t", ["t-0", "log"], ["0", "1"]))
    rig.run(super_streams.delete_super_stream(client, "s"))
    assert (list(vhost.queues), {"s", "t"} & set(vhost.exchanges)) == (["log"], set())
