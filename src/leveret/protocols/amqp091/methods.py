"""The methods of AMQP 0-9-1 with RabbitMQ's extensions, and a codec driven by their layouts.

A layout has one letter for each field: `o` octet, `h` short, `l` long, `q` long long, `b` bit, `s`
short string, `S` long string, and `T` table, which stays encoded. `_` is a reserved short, and has
no value.
"""

from typing import Any, Final, final

from librt.strings import BytesWriter, write_u32_be
from mypy_extensions import i64, u32

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.message.table import MalformedError, check_table, long_string, short_string
from leveret.protocols.amqp091.frames import METHOD, begin_frame, end_frame, malformed, show_octets

_WIDTHS: Final = {"o": 1, "h": 2, "_": 2, "l": 4, "q": 8, "s": 1, "S": 4, "T": 4}
_TEXT_BYTES_MAX: Final = 255


@final
class Method:
    """One method's id and layout, by which it is decoded and encoded."""

    def __init__(self, class_id: int, method_id: int, layout: str) -> None:
        self.id: i64 = class_id << 16 | method_id
        self._layout = layout
        self._widths = bytes([_WIDTHS.get(letter, 0) for letter in layout])

    def decode(self, payload: bytes) -> list[Any]:
        """Return the fields in a method frame's payload."""
        values: list[Any] = []
        at: i64 = 4
        bit: i64 = 0
        for index, letter in enumerate(self._layout):
            width: i64 = self._widths[index]
            if letter == "b" and not bit:
                width, bit = 1, 1
            if at + width > len(payload):
                raise undecodable(payload)
            if letter == "b":
                at += width
                values.append(payload[at - 1] & bit != 0)
                bit <<= 1
                continue
            number = _read_number(payload, at, width)
            at, bit = at + width, 0
            if letter == "s" or letter == "S" or letter == "T":
                if at + number > len(payload):
                    raise undecodable(payload)
                values.append(_checked(letter, payload[at : at + number]))
                at += number
            elif letter != "_":
                values.append(number)
        if at != len(payload):
            raise undecodable(payload)
        return values

    def frame(self, channel: i64, *values: Any) -> bytes:
        """Return the whole frame for this method with these fields."""
        fields = BytesWriter()
        write_u32_be(fields, u32(self.id))
        remaining = list(reversed(values))
        bit = 0
        for letter in self._layout:
            value: Any = 0 if letter == "_" else remaining.pop()
            if letter == "b":
                if not bit:
                    fields.append(0)
                    bit = 1
                fields[-1] = int(fields[-1]) | (bit if value else 0)
                bit <<= 1
                continue
            bit = 0
            if letter == "s":
                fields.write(short_string(value))
            elif letter == "S" or letter == "T":
                fields.write(long_string(value))
            else:
                fields.write(int(value).to_bytes(_WIDTHS[letter], "big"))
        out = BytesWriter()
        begin_frame(out, METHOD, channel, len(fields))
        out.write(fields.getvalue())
        end_frame(out)
        return out.getvalue()


def _read_number(payload: bytes, at: i64, width: i64) -> i64:
    """Read a big-endian integer. An 8-byte one of 2^63 or more comes out negative."""
    number: i64 = payload[at]
    if width == 8 and number > 127:
        number -= 256
    for index in range(at + 1, at + width):
        number = number * 256 + payload[index]
    return number


def _checked(letter: str, field: bytes) -> str | bytes:
    """Validate a string or a table, and decode it if it is a short string."""
    try:
        if letter == "s":
            return field.decode()
        if letter == "T":
            check_table(field, 0, len(field), 1)
    except UnicodeDecodeError:
        raise RefusalError(ReplyCode.FRAME_ERROR, "Malformed UTF-8 in shortstr") from None
    except MalformedError as error:
        raise malformed(error) from None
    return field


def undecodable(payload: bytes) -> RefusalError:
    return RefusalError(ReplyCode.FRAME_ERROR, f"cannot decode {show_octets(payload[4:68])}")


def close_frame(channel: i64, refusal: RefusalError, method_id: i64) -> bytes:
    """Return `connection.close` for channel 0, and `channel.close` for any other."""
    text = str(refusal).encode(errors="replace")
    if len(text) > _TEXT_BYTES_MAX:
        text = text[: _TEXT_BYTES_MAX - 3] + b"..."
    method = CHANNEL_CLOSE if channel else CONNECTION_CLOSE
    reply_text = text.decode(errors="ignore")
    return method.frame(channel, refusal.code, reply_text, method_id >> 16, method_id & 0xFFFF)


CONNECTION_START: Final = Method(10, 10, "ooTSS")
CONNECTION_START_OK: Final = Method(10, 11, "TsSs")
CONNECTION_TUNE: Final = Method(10, 30, "hlh")
CONNECTION_TUNE_OK: Final = Method(10, 31, "hlh")
CONNECTION_OPEN: Final = Method(10, 40, "ssb")
CONNECTION_OPEN_OK: Final = Method(10, 41, "s")
CONNECTION_CLOSE: Final = Method(10, 50, "hshh")
CONNECTION_CLOSE_OK: Final = Method(10, 51, "")
CONNECTION_BLOCKED: Final = Method(10, 60, "s")
CONNECTION_UNBLOCKED: Final = Method(10, 61, "")
CONNECTION_UPDATE_SECRET: Final = Method(10, 70, "Ss")
CONNECTION_UPDATE_SECRET_OK: Final = Method(10, 71, "")

CHANNEL_OPEN: Final = Method(20, 10, "s")
CHANNEL_OPEN_OK: Final = Method(20, 11, "S")
CHANNEL_FLOW: Final = Method(20, 20, "b")
CHANNEL_FLOW_OK: Final = Method(20, 21, "b")
CHANNEL_CLOSE: Final = Method(20, 40, "hshh")
CHANNEL_CLOSE_OK: Final = Method(20, 41, "")

ACCESS_REQUEST: Final = Method(30, 10, "sbbbbb")
ACCESS_REQUEST_OK: Final = Method(30, 11, "h")

EXCHANGE_DECLARE: Final = Method(40, 10, "_ssbbbbbT")
EXCHANGE_DECLARE_OK: Final = Method(40, 11, "")
EXCHANGE_DELETE: Final = Method(40, 20, "_sbb")
EXCHANGE_DELETE_OK: Final = Method(40, 21, "")
EXCHANGE_BIND: Final = Method(40, 30, "_sssbT")
EXCHANGE_BIND_OK: Final = Method(40, 31, "")
EXCHANGE_UNBIND: Final = Method(40, 40, "_sssbT")
EXCHANGE_UNBIND_OK: Final = Method(40, 51, "")

QUEUE_DECLARE: Final = Method(50, 10, "_sbbbbbT")
QUEUE_DECLARE_OK: Final = Method(50, 11, "sll")
QUEUE_BIND: Final = Method(50, 20, "_sssbT")
QUEUE_BIND_OK: Final = Method(50, 21, "")
QUEUE_PURGE: Final = Method(50, 30, "_sb")
QUEUE_PURGE_OK: Final = Method(50, 31, "l")
QUEUE_DELETE: Final = Method(50, 40, "_sbbb")
QUEUE_DELETE_OK: Final = Method(50, 41, "l")
QUEUE_UNBIND: Final = Method(50, 50, "_sssT")
QUEUE_UNBIND_OK: Final = Method(50, 51, "")

BASIC_QOS: Final = Method(60, 10, "lhb")
BASIC_QOS_OK: Final = Method(60, 11, "")
BASIC_CONSUME: Final = Method(60, 20, "_ssbbbbT")
BASIC_CONSUME_OK: Final = Method(60, 21, "s")
BASIC_CANCEL: Final = Method(60, 30, "sb")
BASIC_CANCEL_OK: Final = Method(60, 31, "s")
BASIC_GET: Final = Method(60, 70, "_sb")
BASIC_GET_EMPTY: Final = Method(60, 72, "s")
BASIC_REJECT: Final = Method(60, 90, "qb")
BASIC_RECOVER_ASYNC: Final = Method(60, 100, "b")
BASIC_RECOVER: Final = Method(60, 110, "b")
BASIC_RECOVER_OK: Final = Method(60, 111, "")
BASIC_NACK: Final = Method(60, 120, "qbb")

CONFIRM_SELECT: Final = Method(85, 10, "b")
CONFIRM_SELECT_OK: Final = Method(85, 11, "")

TX_SELECT: Final = Method(90, 10, "")
TX_SELECT_OK: Final = Method(90, 11, "")
TX_COMMIT: Final = Method(90, 20, "")
TX_COMMIT_OK: Final = Method(90, 21, "")
TX_ROLLBACK: Final = Method(90, 30, "")
TX_ROLLBACK_OK: Final = Method(90, 31, "")

# The methods that carry or answer each message are read and written by hand.
PUBLISH_ID: Final = 60 << 16 | 40
RETURN_ID: Final = 60 << 16 | 50
DELIVER_ID: Final = 60 << 16 | 60
GET_OK_ID: Final = 60 << 16 | 71
ACK_ID: Final = 60 << 16 | 80
NACK_ID: Final = 60 << 16 | 120
