"""The bytes on a replication link, which nodes of earlier releases also read."""

import struct
from random import Random
from typing import get_args

import msgspec
import pytest

from leveret.cluster.errors import LinkError
from leveret.cluster.replication import frames
from leveret.cluster.replication.protocol import messages
from leveret.cluster.replication.protocol.messages import Operations
from leveret.protocols.common.input_buffer import InputBuffer

pytestmark = pytest.mark.leveret_only

OPERATIONS, OPERATIONS_SENT = Operations(b"data", {8: 9}), [b"data", {8: 9}, None, 0]
PINNED = [
    (messages.BeginSession(1, 2, inherited_index=3, revision=4), ["Hello", 1, 2, 3, 4]),
    (messages.SnapshotChunk(1, 2, OPERATIONS, True), ["Part", 1, 2, OPERATIONS_SENT, True]),
    (
        messages.SnapshotEnd(1, 2, messages.SnapshotTail(3, OPERATIONS, b"live")),
        ["Final", 1, 2, [3, OPERATIONS_SENT, b"live"]],
    ),
    (
        messages.AppendEntry(
            1, 2, previous_index=3, index=4, commit_index=5, operations=OPERATIONS
        ),
        ["Entry", 1, 2, 3, 4, 5, OPERATIONS_SENT],
    ),
    (messages.Committed(1, 2, index=3), ["Committed", 1, 2, 3]),
    (messages.SessionAccepted(1, 2, 3, {4: 5}), ["Ready", 1, 2, 3, {4: 5}]),
    (messages.ChunkAck(epoch=1, session=2), ["Took", 1, 2]),
    (messages.Ack(1, 2, replica_id=3, index=4), ["Ack", 1, 2, 3, 4]),
    (messages.SessionAborted(1, 2), ["Lost", 1, 2]),
    (messages.Fenced(1), ["Fenced", 1]),
    (messages.StatusRequest(1), ["Poll", 1]),
    (
        messages.Status(
            epoch=1,
            index=2,
            commit_index=3,
            has_leader=True,
            revision=4,
            recovery=messages.RecoveryStatus(5, 6, messages.LastInSync(7, {"a"})),
        ),
        ["Standing", 1, 2, 3, True, 4, [5, 6, [7, ["a"]]]],
    ),
]


def frame(kind, slot_1=0, slot_2=0, payload=b""):
    return struct.pack(">BIqq", kind, len(payload), slot_1, slot_2) + payload


class Recorder:
    """A frame handler that keeps each call's name and arguments."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return lambda *values, **named: self.calls.append((name, *values, *named.values()))


def decoded(reads):
    source, recorder = InputBuffer(), Recorder()
    for data in reads:
        source.add(data)
        while frames.decode_next(source, recorder):
            pass
    return recorder.calls


def test_every_message_is_pinned():
    assert {type(message) for message, _ in PINNED} == set(get_args(messages.ReplicationMessage))


@pytest.mark.parametrize(("message", "sent"), PINNED, ids=[sent[0] for _, sent in PINNED])
def test_a_message_keeps_its_bytes(message, sent):
    expected = frame(0, 7, 1, msgspec.msgpack.encode(sent))
    assert b"".join(frames.encode_message(7, message)) == expected


def test_the_other_frames_keep_their_bytes():
    assert frames.encode_body_start(7, 8) == frame(1, 7, 8)
    assert b"".join(frames.encode_body_chunk(b"abc")) == frame(2, payload=b"abc")
    assert b"".join(frames.encode_shared_messages(b"abc")) == frame(3, 0, 1, b"abc")
    assert frames.encode_release() == frame(4, 0, 1)


def random_frame(random):
    """Return a frame's parts, and the call that it should cause."""
    number, size, data = random.getrandbits(63), random.getrandbits(63), random.randbytes(9)
    message, _ = random.choice(PINNED)
    message = msgspec.structs.replace(message, epoch=random.getrandbits(63))
    header, payload = frames.encode_message(number, message)
    return random.choice(
        [
            ([header, payload], ("on_message", number, message, len(payload))),
            ([frames.encode_body_start(number, size)], ("on_body_start", number, size)),
            (frames.encode_body_chunk(data), ("on_body_chunk", data)),
            (frames.encode_shared_messages(data), ("on_shared_messages", data)),
            ([frames.encode_release()], ("on_release",)),
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_handler_gets_what_was_encoded_however_the_bytes_are_split(seed):
    random = Random(seed)
    parts, calls = zip(*[random_frame(random) for _ in range(100)], strict=True)
    data, step = b"".join(map(b"".join, parts)), random.randint(1, 200)
    assert decoded(data[start : start + step] for start in range(0, len(data), step)) == [*calls]


def test_an_unknown_kind_ends_the_link():
    with pytest.raises(LinkError, match="kind 6"):
        decoded([frame(6)])
