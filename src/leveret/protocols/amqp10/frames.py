"""AMQP 1.0's framing (part 2, section 2.3), and the serial numbers that its frames carry.

size: u32 | data offset, in words: u8 | type: u8 | channel: u16 | body        (big-endian)
"""

from typing import Final

from librt.strings import BytesWriter, write_i64_be
from mypy_extensions import i64

SASL_HEADER: Final = b"AMQP\x03\x01\x00\x00"
AMQP_HEADER: Final = b"AMQP\x00\x01\x00\x00"

AMQP_FRAME: Final = 0
SASL_FRAME: Final = 1
HEADER_BYTES: Final = 8
EMPTY_FRAME: Final = b"\x00\x00\x00\x08\x02\x00\x00\x00"
FRAME_BYTES_MIN: Final = 512
FRAME_BYTES_MAX: Final = 131_072

# The descriptors of the performatives and delivery states that are read without `performatives`.
FLOW: Final = 0x13
TRANSFER: Final = 0x14
DISPOSITION: Final = 0x15
CLOSE: Final = 0x18
ACCEPTED: Final = 0x24
REJECTED: Final = 0x25
RELEASED: Final = 0x26
TRANSACTIONAL_STATE: Final = 0x34

UINT_MAX: Final = 0xFFFFFFFF


def begin_frame(out: BytesWriter, kind: i64, channel: i64, body_bytes: i64) -> None:
    write_i64_be(out, (HEADER_BYTES + body_bytes) << 32 | 2 << 24 | kind << 16 | channel)


def frame_of(kind: i64, channel: i64, body: bytes) -> bytes:
    out = BytesWriter()
    begin_frame(out, kind, channel, len(body))
    out.write(body)
    return out.getvalue()


def serial_difference(later: i64, earlier: i64) -> i64:
    """Subtract numbers that wrap at 32 bits (RFC 1982). The result is negative if `later` isn't."""
    return ((later - earlier + 0x80000000) & UINT_MAX) - 0x80000000
