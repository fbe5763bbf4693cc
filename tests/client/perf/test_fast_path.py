"""The load generator's compiled parts, with no socket and on a clock that the test moves."""

import math
import struct
from contextlib import suppress

import pika.frame
from hypothesis import given, settings
from hypothesis import strategies as st
from pika import spec

from leveret.client.perf.consumer import Consumer
from leveret.client.perf.fast_path import FrameParser
from leveret.client.perf.histogram import Histogram
from leveret.client.perf.pacer import NEVER_NS, Pacer
from leveret.client.perf.publisher import Publisher
from leveret.client.perf.template import TemplateBuilder
from leveret.client.perf.topology import Topology
from leveret.client.perf.tracker import MessageTracker
from leveret.client.perf.workload import Workload
from leveret.message.table import MalformedError
from tests.support.wire import BODY, FRAME_MAX, frame, header_frame, method_frame

MS = 1_000_000
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


class Rig:
    """One publisher and one consumer, with the test in the broker's place."""

    def __init__(self, **options):
        workload = Workload(**options)
        self.tracker, self.producer, self.consumer = (
            MessageTracker(workload),
            FrameParser([]),
            FrameParser([]),
        )
        queues = range(workload.queues)
        template = TemplateBuilder(workload, Topology(workload, "test")).build(1, FRAME_MAX, queues)
        record = self.tracker.add_publisher(queues, 1)
        publisher = Publisher(self.producer.output, 1, workload, template, self.tracker, record)
        self.producer.channels.append(publisher)
        self.consumer.channels.append(Consumer(self.consumer.output, 1, workload, self.tracker, 0))
        self.pacer = Pacer(workload, self.tracker, [publisher], 0)

    def publish(self, now_ns=0):
        """Let the publisher send, and return the method, properties and body of each message."""
        self.wake_ns = self.pacer.publish(now_ns)
        frames = sent(self.producer)
        triples = zip(frames[::3], frames[1::3], frames[2::3], strict=True)
        return [(first.method, second.properties, body.fragment) for first, second, body in triples]

    def answer(self, method):
        self.producer.feed(method_frame(1, method), 0)


def sent(fast_path):
    fast_path.output.flush()
    data, frames = b"".join(fast_path.output.chunks), []
    fast_path.output.chunks.clear()
    while data:
        length, decoded = pika.frame.decode_frame(data)
        data = data[length:]
        frames.append(decoded)
    return frames


def content(body, step=FRAME_MAX):
    pieces = [frame(BODY, 1, body[at : at + step]) for at in range(0, len(body), step)]
    return header_frame(1, len(body)) + b"".join(pieces)


def deliveries(messages, step=FRAME_MAX):
    return b"".join(
        method_frame(1, spec.Basic.Deliver("00000000", tag, False, "", "")) + content(body, step)
        for tag, (_, _, body) in enumerate(messages, 1)
    )


def test_keys_priorities_and_headers_vary_from_message_to_message():
    options = {"exchange_type": "topic", "queues": 2, "keys": 3, "priority": 3, "ttl": 5}
    messages = Rig(count=6, changing_headers=True, headers={"k": "<{key}>"}, **options).publish()
    for number, (method, properties, body) in enumerate(messages):
        assert method.routing_key == f"q{number % 2:08}.k{number % 3:08}.created"
        assert (properties.priority, properties.expiration) == (number % 4, "5")
        assert properties.headers["k"] == f"<{number % 3:08}>"
        assert properties.message_id.endswith(f"-{number:012}")
        assert len(body) == 256
    assert len(messages) == 6


def test_a_stall_is_charged_to_every_message_that_was_due():
    rig = Rig(rate=1000, size=16)
    first = rig.publish(0)
    assert (len(first), rig.wake_ns) == (1, MS)
    rig.producer.output.is_backed_up = True
    assert (rig.publish(50 * MS), rig.wake_ns) == ([], NEVER_NS)
    rig.producer.output.is_backed_up = False
    late = rig.publish(100 * MS)
    assert [struct.unpack(">qq", body) for _, _, body in late] == [
        (n * MS, n) for n in range(1, 101)
    ]
    rig.consumer.feed(deliveries(late), 100 * MS)
    assert 49 * MS <= rig.tracker.latency_ns.percentile(50) < 50 * MS


def test_what_is_in_flight_is_limited_and_topped_up_in_batches():
    rig = Rig(in_flight=20)
    messages = rig.publish()
    assert len(messages) == 20
    rig.consumer.feed(deliveries(messages[:4]), 0)
    assert rig.publish() == []
    rig.consumer.feed(deliveries(messages[4:5]), 0)
    assert len(rig.publish()) == 5


def test_confirms_may_come_in_any_order():
    rig = Rig(confirm=5)
    assert len(rig.publish()) == 5
    rig.answer(spec.Basic.Ack(3))
    rig.answer(spec.Basic.Ack(3))
    rig.answer(spec.Basic.Nack(4, multiple=True))
    assert (rig.tracker.answered, rig.tracker.nacked, rig.tracker.in_flight()) == (4, 3, 2)
    assert len(rig.publish()) == 4


def test_a_refused_message_is_neither_awaited_nor_a_duplicate_if_it_comes():
    rig = Rig(confirm=3, mandatory=True)
    messages = rig.publish()
    returned = method_frame(1, spec.Basic.Return(312, "NO_ROUTE", "", ""))
    rig.producer.feed(returned + content(messages[0][2]), 0)
    rig.answer(spec.Basic.Nack(2))
    assert (rig.tracker.returned, rig.tracker.in_flight()) == (1, 1)
    rig.consumer.feed(deliveries(messages[1:]), 0)
    assert (rig.tracker.in_flight(), rig.tracker.duplicated, rig.tracker.out_of_order) == (0, 0, 0)


def test_channel_flow_pauses_a_publisher():
    rig = Rig(count=1)
    rig.answer(spec.Channel.Flow(False))
    rig.pacer.publish(0)
    assert [sent_frame.method for sent_frame in sent(rig.producer)] == [spec.Channel.FlowOk(False)]
    rig.answer(spec.Channel.Flow(True))
    rig.pacer.publish(0)
    assert rig.tracker.published == 1


def test_each_ack_mode_sends_its_acks():
    def acks(**options):
        rig = Rig(count=10, **options)
        rig.consumer.feed(deliveries(rig.publish()), 0)
        rig.consumer.channels[0].ack_all()
        return [
            (sent_frame.method.delivery_tag, sent_frame.method.multiple)
            for sent_frame in sent(rig.consumer)
        ]

    one_by_one = [(tag, False) for tag in range(1, 11)]
    assert acks(ack="auto") == []
    assert acks(ack=1) == one_by_one
    assert acks(ack=4) == [(4, True), (8, True), (10, True)]
    assert sorted(acks(ack="shuffled")) == one_by_one != acks(ack="shuffled")


@quick
@given(st.integers(1, 120), st.integers(1, 300))
def test_frames_and_reads_may_be_cut_anywhere(frame_bytes, read_bytes):
    rig, other = Rig(count=3, size=100), method_frame(0, spec.Connection.Unblocked())
    data = other + deliveries(rig.publish(7), frame_bytes) + other
    reads = [data[at : at + read_bytes] for at in range(0, len(data), read_bytes)]
    assert b"".join(rig.consumer.feed(read, 12) for read in reads) == 2 * other
    assert (rig.tracker.received, rig.tracker.in_flight()) == (3, 0)
    assert rig.tracker.latency_ns.percentile(100) == 5


@quick
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_input_is_refused_or_counted(damage):
    rig = Rig(count=3, size=16, queues=2)
    data = bytearray(deliveries(rig.publish()))
    for at, octet in damage:
        data[at] = octet
    with suppress(MalformedError, IndexError):
        rig.consumer.feed(bytes(data), 0)
    assert 0 <= rig.tracker.in_flight() <= 3


@quick
@given(st.lists(st.integers(0, 10**13), min_size=1), st.sampled_from([50.0, 99.0, 100.0]))
def test_a_percentile_is_at_most_one_percent_too_high(values, percent):
    halves, whole = (Histogram(), Histogram()), Histogram()
    for index, value in enumerate(values):
        halves[index % 2].record(value, 1)
    for half in halves:
        whole.merge(half)
    exact = sorted(values)[math.ceil(len(values) * percent / 100) - 1]
    assert exact <= whole.percentile(percent) <= exact * 1.01
