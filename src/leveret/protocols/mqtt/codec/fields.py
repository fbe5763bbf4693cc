"""MQTT's data representations: integers, strings and binary data."""

from typing import Final, final

from librt.strings import BytesWriter, read_u16_be
from mypy_extensions import i64, u8

from leveret.protocols.mqtt.codec.codes import malformed, protocol_error

VARINT_MAX: Final = (1 << 28) - 1
STRING_BYTES_MAX: Final = 0xFFFF


@final
class PacketReader:
    """Reads the fields in `data[at:end]`, and refuses one that runs past `end`."""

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


def reader_of(data: bytes) -> PacketReader:
    return PacketReader(data, 0, len(data))


def is_text(data: bytes) -> bool:
    """Return whether `data` is a valid MQTT string."""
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
    """Encode a Variable Byte Integer."""
    out = BytesWriter()
    write_varint(out, value)
    return out.getvalue()


def with_length(data: bytes) -> bytes:
    """Prefix a string or binary data with its two-byte length."""
    return len(data).to_bytes(2, "big") + data


def with_varint_length(data: bytes) -> bytes:
    """Prefix properties, or the rest of a packet, with their length as a Variable Byte Integer."""
    return varint(len(data)) + data


def packet(first_byte: int, rest: bytes) -> bytes:
    return bytes([first_byte]) + with_varint_length(rest)


def write_ack(out: BytesWriter, first_byte: i64, packet_id: i64, reason: i64) -> None:
    """Write PUBACK, PUBREC, PUBREL or PUBCOMP. Only MQTT 5 allows a reason other than 0."""
    out.append(u8(first_byte))
    out.append(u8(3) if reason else u8(2))
    write_two_bytes(out, packet_id)
    if reason:
        out.append(u8(reason))
