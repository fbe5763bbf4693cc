"""Where a read ends must make no difference."""

from contextlib import closing
from functools import cache
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st
from pika import spec

from leveret.storage.limits import StorageLimits
from tests.broker.queue.model.client import message_frames
from tests.support.manual import ManualNode, ManualSocket
from tests.support.strategies import seeded
from tests.support.wire import BODY, HEARTBEAT, PROTOCOL_HEADER, frame, header_frame, method_frame

ENDS_EVERYWHERE = b"\xce" * 9
CONVERSATION = b"".join(
    [
        PROTOCOL_HEADER,
        method_frame(0, spec.Connection.StartOk({}, "PLAIN", "\0guest\0guest")),
        method_frame(0, spec.Connection.TuneOk(8, 4096, 0)),
        method_frame(0, spec.Connection.Open("/")),
        method_frame(1, spec.Channel.Open()),
        method_frame(2, spec.Channel.Open()),
        method_frame(1, spec.Queue.Declare(0, "q", exclusive=True)),
        method_frame(2, spec.Basic.Publish(routing_key="q")),
        header_frame(2, 12),
        frame(BODY, 2, b"inter"),
        frame(HEARTBEAT, 0, b""),
        message_frames(1, "q", ENDS_EVERYWHERE, headers={"k": 1}),
        frame(BODY, 2, b"leaved!"),
        message_frames(1, "q", b""),
        method_frame(1, spec.Basic.Get(0, "q")) * 4,
        method_frame(1, spec.Basic.Ack(3, True)),
        method_frame(0, spec.Connection.Close(200, "", 0, 0)),
    ]
)


def answer_to(cuts):
    with closing(ManualNode(StorageLimits(reserve_bytes=16))) as node:
        socket = ManualSocket(node.broker)
        for start, end in pairwise([0, *sorted(cuts), len(CONVERSATION)]):
            socket.connection.feed(CONVERSATION[start:end])
            node.host.settle()
        return bytes(socket.output)


@cache
def whole_answer():
    answer = answer_to([])
    assert frame(BODY, 1, ENDS_EVERYWHERE) in answer
    assert frame(BODY, 1, b"interleaved!") in answer
    assert answer.endswith(method_frame(0, spec.Connection.CloseOk()))
    return answer


def test_one_cut_at_any_byte():
    for cut in range(1, len(CONVERSATION)):
        assert answer_to([cut]) == whole_answer(), cut


def test_reads_of_any_one_size():
    for size in range(1, 40):
        assert answer_to(range(size, len(CONVERSATION), size)) == whole_answer(), size


@seeded
@given(st.sets(st.integers(1, len(CONVERSATION) - 1), min_size=2, max_size=40))
def test_many_cuts(cuts):
    assert answer_to(cuts) == whole_answer()
