"""The bytes of each frame on a forwarding link, which nodes of earlier releases also read."""

import struct
from random import Random

import pytest
from librt.strings import BytesWriter

from leveret.broker.errors import RefusalError, ReplyCode, not_found
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.handlers import (
    NOT_SET,
    ClientHandler,
    PublishFields,
    Reply,
    ServerHandler,
)
from leveret.cluster.forwarding.message_reader import MessageReader
from leveret.message.message import Message, make_address
from leveret.message.table import MalformedError
from leveret.storage.message_codec import write_message
from tests.cluster.pair import two_nodes

pytestmark = pytest.mark.leveret_only

FLAGS = (
    "wants_commit",
    "is_move",
    "sender_keeps_copy",
    "refuse_if_full",
    "refuse_if_last_refused",
    "is_replicated",
    "is_new_queue",
)
MESSAGE = Message(make_address("", "q"), bytes(2), b"body")


def fields(**values):
    result = PublishFields()
    for name, value in values.items():
        setattr(result, name, value)
    return result


def written(write, *arguments, **keywords):
    out = BytesWriter()
    write(out, *arguments, **keywords)
    return out.getvalue()


def frame(kind, *slots, payload=b""):
    return struct.pack(">BIqqq", kind, len(payload), *(*slots, 0, 0, 0)[:3]) + payload


def comparable(value):
    if isinstance(value, PublishFields):
        return [getattr(value, name) for name in (*FLAGS, "delay_ms", "due_wall_ms")]
    if isinstance(value, Reply):
        return value.value, value.consumer_count
    if isinstance(value, RefusalError):
        return value.code, value.detail
    return (value.properties, value.body) if isinstance(value, Message) else value


def recorder(interface, calls):
    """Return a handler that appends each call's frame name and arguments to `calls`."""

    def method(name):
        def record(self, *arguments, **keywords):
            calls.append(
                (name[3:], [comparable(value) for value in (*arguments, *keywords.values())])
            )

        return record

    names = [name for name in dir(interface) if name.startswith("on_")]
    return type("Recorder", (interface,), {name: method(name) for name in names})()


def decoded(data, bodies):
    calls, offset = [], 0
    handlers = recorder(ClientHandler, calls), recorder(ServerHandler, calls)
    decoder = frames.FrameDecoder(*handlers, MessageReader(bodies))
    while offset < len(data):
        length = frames.payload_length(data, offset)
        decoder.decode(data, offset, length)
        offset += frames.HEADER_BYTES + length
    return calls


@pytest.fixture(scope="module")
def bodies():
    return two_nodes()[0].store.bodies


STORED = written(write_message, MESSAGE)
NO_CONDITIONS = {"if_unused": False, "if_empty": False, "is_replicated": False}
PINNED = [
    (written(frames.write_body_start, 7), frame(1, 7)),
    (b"".join(frames.frame_body_chunk(b"abc")), frame(2, payload=b"abc")),
    (written(frames.write_release_message), frame(3)),
    (written(frames.write_revision), frame(3, 2)),
    (written(frames.write_reply, 7, Reply(8, 9)), frame(10, 7, 8, 9)),
    (written(frames.write_refusal, 7, not_found("no")), frame(11, 7, 404, payload=b"no")),
    (written(frames.write_confirm, 7, 8, None), frame(12, 7, 8)),
    (written(frames.write_confirm, 7, 8, not_found("no")), frame(12, 7, 8, 404, payload=b"no")),
    (written(frames.write_deliver, 7, 8, 9, True, MESSAGE), frame(13, 7, 8, 19, payload=STORED)),
    (written(frames.write_deliver, 7, 8, 9, False, None), frame(13, 7, 8, 18)),
    (written(frames.write_consumer_cancelled, 7), frame(14, 7)),
    (written(frames.write_delivered_position, 7, 8, 9), frame(15, 7, 8, 9)),
    (written(frames.write_publish, 7, 8, fields(), MESSAGE), frame(20, 7, 8, payload=STORED)),
    *[
        (written(frames.write_publish, 7, 8, fields(**values), None), frame(20, 7, 8, flags))
        for values, flags in [
            ({"wants_commit": True}, 1),
            ({"is_move": True}, 2),
            ({"sender_keeps_copy": True}, 4),
            ({"sender_keeps_copy": True, "refuse_if_last_refused": True}, 0x104),
            ({"delay_ms": 9}, 0x908),
            ({"sender_keeps_copy": True, "delay_ms": 9}, 0xA0C),
            ({"refuse_if_full": True}, 16),
            ({"is_replicated": True}, 32),
            ({"is_new_queue": True}, 64),
            ({"due_wall_ms": 9}, 0x980),
        ]
    ],
    (written(frames.write_credit, 7, 8, 9), frame(21, 7, 8, 9)),
    (written(frames.write_settle, 7, 8, 9, 2), frame(22, 7, 8, 0x902)),
    (written(frames.write_stage_publish, 7, 8, True, MESSAGE), frame(23, 7, 8, 1, payload=STORED)),
    (written(frames.write_stage_settle, 7, 8, 9, 2), frame(24, 7, 8, 0x902)),
    (written(frames.write_delivery_report, 7, 8), frame(25, 7, 8)),
    (written(frames.write_count, 7, 8), frame(30, 7, 8)),
    (written(frames.write_purge, 7, 8), frame(31, 7, 8)),
    *[
        (written(frames.write_delete, 7, 8, **NO_CONDITIONS | {name: True}), frame(32, 7, 8, flag))
        for name, flag in [("if_unused", 1), ("if_empty", 2), ("is_replicated", 32)]
    ],
    (
        written(frames.write_consume, 7, 8, exclusive=True, has_unacked=False, arguments=b"x"),
        frame(33, 7, 8, 1, payload=b"x"),
    ),
    (
        written(frames.write_consume, 7, 8, exclusive=False, has_unacked=True, arguments=b""),
        frame(33, 7, 8, 2),
    ),
    (written(frames.write_get, 7, 8, 9), frame(34, 7, 8, 9)),
    (written(frames.write_cancel, 7, 8, 9), frame(35, 7, 8, 9)),
    (written(frames.write_close, 7, 8, 9), frame(36, 7, 8, 9)),
    (written(frames.write_pause, 7, 8, 9), frame(37, 7, 8, 9)),
    (written(frames.write_commit, 7, 8), frame(38, 7, 8)),
    (written(frames.write_check_leader, 7, 8), frame(39, 7, 8)),
    (written(frames.write_sync, 7, 8, is_replicated=True), frame(40, 7, 8, 1)),
]


@pytest.mark.parametrize(("actual", "expected"), PINNED, ids=[str(pair[1][0]) for pair in PINNED])
def test_a_frame_keeps_its_bytes(actual, expected):
    assert actual == expected


def random_fields(random):
    values = {name: random.random() < 0.5 for name in FLAGS}
    values["refuse_if_last_refused"] &= values["sender_keeps_copy"]
    step = 2 if values["sender_keeps_copy"] else 1  # A moved message's time is rounded up to this.
    values[random.choice(["delay_ms", "due_wall_ms"])] = random.choice(
        [NOT_SET, 0, step * random.getrandbits(47)]
    )
    return fields(**values)


def random_value(random, name):
    match name:
        case "fields":
            return random_fields(random)
        case "message":
            return Message(make_address("", "q"), bytes(2), random.randbytes(random.randrange(99)))
        case "refusal":
            return RefusalError(random.choice(list(ReplyCode)[1:]), "é" * random.randrange(9))
        case "reply":
            return Reply(random.getrandbits(63), random.getrandbits(63))
        case "arguments" | "actor" | "headers" | "getter":
            return random.randbytes(random.randrange(9))
        case "outcome":
            return random.getrandbits(8)
        case "count" | "tag" | "ready_count":  # These share their slot.
            return random.getrandbits(55)
    if name.startswith(("is_", "if_", "has_")) or name in ("exclusive", "redelivered"):
        return random.random() < 0.5
    return random.getrandbits(random.choice([1, 8, 63]))


# By frame, the names of its fields. A compiled function has no signature to read them from.
FIELDS = {
    "reply": "request_id reply",
    "refusal": "request_id refusal",
    "confirm": "batch_id count refusal",
    "deliver": "consumer_id deadline_ms ready_count redelivered message",
    "consumer_cancelled": "consumer_id",
    "delivered_position": "queue_key subqueue_key position",
    "publish": "queue_key batch_id fields message",
    "credit": "consumer_id credit_bytes prefetch",
    "settle": "consumer_id first_tag count outcome",
    "delivery_report": "consumer_id delivered_tag",
    "single_active": "consumer_id is_active",
    "link_credit": "consumer_id last_tag",
    "modify": "consumer_id tag outcome headers",
    "drain": "request_id consumer_id",
    "stage_publish": "transaction_id queue_key is_replicated message",
    "stage_settle": "transaction_id consumer_id tag outcome",
    "commit": "request_id transaction_id",
    "count": "request_id queue_key",
    "purge": "request_id queue_key actor",
    "delete": "request_id queue_key if_unused if_empty is_replicated actor",
    "consume": "request_id queue_key exclusive has_unacked arguments",
    "get": "request_id queue_key consumer_id getter",
    "pause": "request_id consumer_id delivered_tag",
    "cancel": "request_id consumer_id delivered_tag",
    "close": "request_id consumer_id delivered_tag",
    "check_leader": "request_id queue_key",
    "sync": "request_id queue_key is_replicated",
}


def test_the_round_trip_covers_every_handler():
    handlers = {name[3:] for name in dir(ClientHandler) + dir(ServerHandler) if name[:3] == "on_"}
    assert handlers == {*FIELDS, "revision"}


@pytest.mark.parametrize("seed", range(20))
def test_a_handler_gets_what_was_written(seed, bodies):
    random, out, expected = Random(seed), BytesWriter(), []
    for name in random.choices(list(FIELDS), k=200):
        values = {field: random_value(random, field) for field in FIELDS[name].split()}
        getattr(frames, f"write_{name}")(out, **values)
        expected.append((name, [comparable(value) for value in values.values()]))
    assert decoded(out.getvalue(), bodies) == expected


def test_an_empty_payload_repeats_the_last_message(bodies):
    data = frame(13, 1, payload=STORED) + frame(13, 2)
    assert [values[-1] for _, values in decoded(data, bodies)] == [comparable(MESSAGE)] * 2


def test_only_a_first_frame_announces_a_revision(bodies):
    assert decoded(frame(3, 1) + frame(3), bodies) == [("revision", [1])]


@pytest.mark.parametrize("kind", [0, 4, 19, 29, 99, 255])
def test_an_unknown_kind_is_malformed(kind, bodies):
    with pytest.raises(MalformedError, match=f"kind {kind}"):
        decoded(frame(kind), bodies)
