"""The encoding of a message in the journal, in segments and between replicas.

The fields are flags, body size, address, properties, `hidden_fields` if any, and then the body
or the id of its file.
"""

from typing import Final

from librt.strings import BytesWriter, read_i64_be, read_u32_be, write_i64_be, write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.message.message import Message
from leveret.storage.bodies import BodyFiles

_PERSISTENT: Final = 1
_BODY_FILE: Final = 2
_HIDDEN_FIELDS: Final = 4


def write_message(out: BytesWriter, message: Message) -> None:
    write_head(out, message)
    out.write(message.body)


def write_head(out: BytesWriter, message: Message) -> None:
    """Write everything that comes before `message.body`."""
    file = message.file
    flags: i64 = _PERSISTENT if message.persistent else 0
    if file is not None:
        flags |= _BODY_FILE
    if len(message.hidden_fields):
        flags |= _HIDDEN_FIELDS
    out.append(u8(flags))
    write_u32_be(out, u32(message.size()))
    out.write(message.address)
    write_sized(out, message.properties)
    if flags & _HIDDEN_FIELDS:
        write_sized(out, message.hidden_fields)
    if file is not None:
        write_i64_be(out, file.id)


def message_length(message: Message) -> i64:
    """Return how many bytes `write_message` writes."""
    length = i64(len(message.address)) + len(message.properties) + len(message.body) + 9
    if len(message.hidden_fields):
        length += 4 + len(message.hidden_fields)
    return length if message.file is None else length + 8


def read_body_size(data: bytes, at: i64) -> i64:
    return i64(read_u32_be(data, at + 1))


def read_inline_size(data: bytes, at: i64) -> i64:
    """Return the size of the body, or 0 if the body is in a file."""
    return 0 if data[at] & _BODY_FILE else read_body_size(data, at)


def read_message(data: bytes, at: i64, bodies: BodyFiles) -> Message:
    flags: i64 = data[at]
    size = read_body_size(data, at)
    key_at = at + 6 + data[at + 5]
    address_end = key_at + 1 + data[key_at]
    properties = read_sized(data, address_end)
    message = Message(data[at + 5 : address_end], properties, b"")
    message.persistent = flags & _PERSISTENT != 0
    at = address_end + 4 + len(properties)
    if flags & _HIDDEN_FIELDS:
        message.hidden_fields = read_sized(data, at)
        at += 4 + len(message.hidden_fields)
    if flags & _BODY_FILE:
        message.file = bodies.find(read_i64_be(data, at), size)
    else:
        message.body = data[at : at + size]
    return message


def write_sized(out: BytesWriter, data: bytes) -> None:
    """Write bytes after their 32-bit length."""
    write_u32_be(out, u32(i64(len(data))))
    out.write(data)


def read_sized(data: bytes, at: i64) -> bytes:
    return data[at + 4 : at + 4 + i64(read_u32_be(data, at))]
