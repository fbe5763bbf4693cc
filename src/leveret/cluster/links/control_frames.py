"""The frames of the control link.

A frame is its length in four bytes, and then a `Frame` as a MessagePack array.
"""

from enum import IntEnum
from typing import Final

import msgspec
from msgspec import Raw, Struct

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.cluster.errors import LinkError

MESSAGE_BYTES_MAX: Final = 16 << 20

_FRAME_BYTES_MAX = MESSAGE_BYTES_MAX + 1024
_LENGTH_BYTES = 4


class FrameKind(IntEnum):
    """What a frame asks or answers."""

    SEND = 0  # A message that gets no reply.
    CALL = 1
    NEXT = 2  # Asks for the next part of a streamed reply.
    CANCEL = 3  # Ends a streamed reply early.
    REPLY = 4  # The result of a call, or the end of a streamed reply.
    PART = 5  # One part of a streamed reply.
    REFUSAL = 6  # The call failed. The body is a `RefusalBody`.


class Frame(Struct, array_like=True):
    """One message on the control link."""

    kind: FrameKind
    call_id: int  # Pairs a reply with its call. It is 0 for `SEND`.
    topic: str  # Selects the handler of a `SEND` or a `CALL`.
    revision: int  # The last change of metadata that the sender had applied.
    body: Raw


class RefusalBody(Struct, array_like=True):
    """A `RefusalError` on its way to the caller."""

    code: ReplyCode
    detail: bytes  # It may quote a name that is not UTF-8.


_frame_decoder = msgspec.msgpack.Decoder(Frame)


def encode(message: object) -> Raw:
    """Encode a frame's body. Raise `RefusalError` if it is too large."""
    body = msgspec.msgpack.encode(message)
    if len(body) > MESSAGE_BYTES_MAX:
        raise RefusalError(
            ReplyCode.RESOURCE_ERROR,
            f"a message between nodes has {len(body)} bytes, over {MESSAGE_BYTES_MAX}",
        )
    return Raw(body)


EMPTY_BODY: Final = encode(None)


def encode_refusal(error: RefusalError) -> Raw:
    return encode(RefusalBody(error.code, error.detail.encode(errors="surrogateescape")))


def decode_refusal(body: Raw) -> RefusalError:
    refusal = msgspec.msgpack.decode(body, type=RefusalBody)
    return RefusalError(refusal.code, refusal.detail.decode(errors="surrogateescape"))


def encode_frame(frame: Frame) -> bytes:
    encoded = msgspec.msgpack.encode(frame)
    return len(encoded).to_bytes(_LENGTH_BYTES) + encoded


def pop_frame(buffer: bytearray) -> Frame | None:
    """Remove the first frame from `buffer` and return it, or None if it is incomplete."""
    if len(buffer) < _LENGTH_BYTES:
        return None
    size = int.from_bytes(buffer[:_LENGTH_BYTES])
    if size > _FRAME_BYTES_MAX:
        raise LinkError(f"it sent a frame of {size} bytes")
    end = _LENGTH_BYTES + size
    if len(buffer) < end:
        return None
    try:
        frame = _frame_decoder.decode(buffer[_LENGTH_BYTES:end])
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise LinkError("it sent a malformed frame") from None
    del buffer[:end]  # A bytearray drops its first bytes without moving the rest.
    return frame
