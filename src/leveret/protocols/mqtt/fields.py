"""The types that packets are made of: integers, strings and binary data."""

from typing import Final, final

from librt.strings import BytesWriter, read_u16_be
from mypy_extensions import i64, u8

from leveret.protocols.mqtt.codes import malformed, protocol_error

VARINT_MAX: Final = (1 << 28) - 1
STRING_BYTES_MAX: Final = 0xFFFF


@final
class Reader:
    """Reads `data[at:end]`, and refuses to pass its end."""

    def __init__(self, data: bytes, at: i64, end: i64) -> None:
        self.data = data
        self.at = at
        self.end = end

    def has_more(self) -> bool:
        return self.at < self.end

    def require_end(self) -> None:
        if self.at < self.end:
            raise malformed("a packet has bytes after its last field")

    def byte(self) -> i64:
        return self.data[self._skip(1)]

    def two_bytes(self) -> i64:
        return i64(read_u16_be(self.data, self._skip(2)))

    def packet_id(self) -> i64:
        packet_id = self.two_bytes()
        if not packet_id:
            raise protocol_error("a packet identifier is 0")
        return packet_id

    def varint(self) -> i64:
        value: i64 = 0
        for shift in range(i64(0), 28, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                if shift and not byte:
                    raise malformed("an integer is not in its shortest form")
                return value
        raise malformed("an integer has more than four bytes")

    def take(self, count: i64) -> bytes:
        at = self._skip(count)
        return self.data[at : at + count]

    def binary(self) -> bytes:
        return self.take(self.two_bytes())

    def string(self) -> bytes:
        text = self.binary()
        if not is_text(text):
            raise malformed("a string is not UTF-8, or holds U+0000")
        return text

    def _skip(self, count: i64) -> i64:
        at = self.at
        if at + count > self.end:
            raise malformed("a field runs past the end of its packet")
        self.at = at + count
        return at


def reader_of(data: bytes) -> Reader:
    return Reader(data, 0, len(data))


def is_text(data: bytes) -> bool:
    """Whether MQTT allows it as a string."""
    try:
        return len(data) <= STRING_BYTES_MAX and "\0" not in data.decode()
    except UnicodeDecodeError:
        return False


def write_two_bytes(out: BytesWriter, value: i64) -> None:
    out.append(u8(value >> 8))
    out.append(u8(value & 0xFF))


def write_varint(out: BytesWriter, value: i64) -> None:
    while value > 0x7F:
        out.append(u8(value & 0x7F | 0x80))
        value >>= 7
    out.append(u8(value))


def varint_bytes(value: i64) -> i64:
    count: i64 = 1
    while value > 0x7F:
        count += 1
        value >>= 7
    return count


def varint(value: i64) -> bytes:
    out = BytesWriter()
    write_varint(out, value)
    return out.getvalue()


def sized(data: bytes) -> bytes:
    """As a string or binary data."""
    return len(data).to_bytes(2, "big") + data


def counted(data: bytes) -> bytes:
    """As a list of properties, or the rest of a packet."""
    return varint(len(data)) + data


def packet(first_byte: int, rest: bytes) -> bytes:
    return bytes([first_byte]) + counted(rest)


def write_ack(out: BytesWriter, first_byte: i64, packet_id: i64, reason: i64) -> None:
    """PUBACK, PUBREC, PUBREL or PUBCOMP. Only version 5 takes a reason other than 0."""
    out.append(u8(first_byte))
    out.append(u8(3) if reason else u8(2))
    write_two_bytes(out, packet_id)
    if reason:
        out.append(u8(reason))
