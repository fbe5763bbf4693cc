"""AMQP framing (specification, section 4.2.3), and the errors that break it."""

from typing import Final

from librt.strings import BytesWriter, write_i64_be, write_u16_be, write_u32_be
from mypy_extensions import i64, u8, u16, u32

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.message.table import MalformedError, UnknownTypeError

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"

METHOD: Final = 1
HEADER: Final = 2
BODY: Final = 3
HEARTBEAT: Final = 8
FRAME_END: Final = 0xCE

PREFIX_BYTES: Final = 7  # Type, channel and size.
OVERHEAD_BYTES: Final = 8  # The prefix and the end marker.
BASIC_CLASS: Final = 60
HEARTBEAT_FRAME: Final = b"\x08\x00\x00\x00\x00\x00\x00\xce"

_END_AS_HIGH_BYTE: Final = (FRAME_END - 256) << 56
_OCTETS_SHOWN: Final = 16


def begin_frame(out: BytesWriter, kind: i64, channel: i64, size: i64) -> None:
    """Write a frame's type, channel and payload size."""
    out.append(u8(kind))
    write_u16_be(out, u16(channel))
    write_u32_be(out, u32(size))


def next_frame(out: BytesWriter, kind: i64, channel: i64, size: i64) -> None:
    """End one frame and begin another, in one write."""
    write_i64_be(out, _END_AS_HIGH_BYTE | kind << 48 | channel << 32 | size)


def end_frame(out: BytesWriter) -> None:
    out.append(u8(FRAME_END))


def show_octets(data: bytes) -> str:
    """Format bytes as Erlang prints a binary, which is how RabbitMQ's reply texts show them."""
    if data and all(32 <= octet < 127 for octet in data):
        return f'<<"{data.decode()}">>'
    return f"<<{','.join([str(octet) for octet in data])}>>"


def without_octets(text: str) -> str:
    """Return a reply text with the bytes that it quotes left out."""
    start, stop = text.find("<<"), text.rfind(">>")
    return text if start < 0 else f"{text[:start]}<<...>>{text[max(start, stop + 2) :]}"


def frame_error(kind: i64, payload: bytes, problem: str) -> RefusalError:
    return RefusalError(ReplyCode.FRAME_ERROR, f"{_show_frame(kind, payload)}: {problem}")


def malformed(error: MalformedError) -> RefusalError:
    """Return the refusal for a malformed field. RabbitMQ answers an unknown type with 541."""
    code = (
        ReplyCode.INTERNAL_ERROR if isinstance(error, UnknownTypeError) else ReplyCode.FRAME_ERROR
    )
    return RefusalError(code, str(error))


def unexpected_frame(kind: i64, payload: bytes) -> RefusalError:
    return RefusalError(ReplyCode.UNEXPECTED_FRAME, _show_frame(kind, payload))


def _show_frame(kind: i64, payload: bytes) -> str:
    extent = "all" if len(payload) <= _OCTETS_SHOWN else f"first {_OCTETS_SHOWN}"
    return f"type {kind}, {extent} octets = {show_octets(payload[:_OCTETS_SHOWN])}"
