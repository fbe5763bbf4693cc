"""The control link's frames keep the bytes that release 0.1 sends and expects."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret.broker.errors import not_found
from leveret.cluster.links.control_frames import (
    Frame,
    FrameKind,
    decode_refusal,
    encode,
    encode_frame,
    encode_refusal,
    pop_frame,
)

pytestmark = pytest.mark.leveret_only


def test_a_refusal_has_the_bytes_of_release_0_1():
    frame = Frame(FrameKind.REFUSAL, 7, "", 9, encode_refusal(not_found("no \udcff")))
    array = msgspec.msgpack.encode([6, 7, "", 9, [404, b"no \xff"]])
    assert encode_frame(frame) == len(array).to_bytes(4) + array
    refusal = decode_refusal(frame.body)
    assert (refusal.code, refusal.detail) == (404, "no \udcff")


@given(st.lists(st.binary()), st.integers(1, 50))
def test_frames_survive_any_split_of_their_bytes(bodies, chunk_bytes):
    sent = [Frame(FrameKind.SEND, 0, "topic", 1, encode(body)) for body in bodies]
    data, buffer, received = b"".join(map(encode_frame, sent)), bytearray(), []
    for start in range(0, len(data), chunk_bytes):
        buffer += data[start : start + chunk_bytes]
        while (frame := pop_frame(buffer)) is not None:
            received.append(frame)
    assert (received, buffer) == (sent, b"")
