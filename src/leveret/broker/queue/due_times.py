"""The headers by which a publisher says when a message is due."""

import math
import re
from decimal import Decimal
from typing import Final

from librt.strings import BytesWriter, read_i32_be, read_i64_be, write_i32_be
from mypy_extensions import i32, i64

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.queue.receipt import Receipt
from leveret.message.lookup import header, header_offset, with_header, with_properties
from leveret.message.message import DELAY, DELIVER_AFTER, DELIVER_AT, Message
from leveret.message.table import Timestamp, decode_value, encode_value, type_name
from leveret.runtime.scheduler import Scheduler

DELAY_MS_MAX: Final = 3653 * 24 * 3600 * 1000  # Any ten years.

_FAR_MS: Final = 1 << 60
_DIGITS: Final = re.compile(r"[+-]?[0-9]{1,30}")


def take_due_time(message: Message, receipt: Receipt, scheduler: Scheduler) -> Message:
    """The message without `x-deliver-after` and `x-deliver-at`. The receipt gets the later time.

    That is a reading of the broker's clock, or the bitwise inverse of a time of day.
    """
    due_ms: i64 = 0
    value = header(message.properties, DELIVER_AFTER)
    if len(value):
        wait_ms = _require_near(DELIVER_AFTER, _milliseconds(DELIVER_AFTER, value))
        if wait_ms < 0:
            raise _invalid(DELIVER_AFTER, f"{wait_ms} is negative")
        due_ms = scheduler.now_ms + wait_ms
        message = with_header(message, DELIVER_AFTER, b"")
    value = header(message.properties, DELIVER_AT)
    if len(value):
        at_ms = max(_milliseconds(DELIVER_AT, value), i64(0))
        wait_ms = _require_near(DELIVER_AT, at_ms - scheduler.wall_ms())
        if not due_ms or scheduler.now_ms + wait_ms > due_ms:
            due_ms = ~at_ms
        message = with_header(message, DELIVER_AT, b"")
    receipt.due_ms = due_ms
    return message


def due_on_broker_clock(due_ms: i64, scheduler: Scheduler) -> i64:
    """Convert a receipt's due time, which may be a wall-clock time, to the broker's clock."""
    if due_ms >= 0:
        return due_ms
    return max(~due_ms - scheduler.wall_clock.ahead_ms, scheduler.now_ms)


def delay_of(message: Message) -> i64:
    """How long a delayed exchange should hold it. Not at all, unless this is positive."""
    at = header_offset(message.properties, DELAY)
    if at and message.properties[at] == ord("I"):
        return i64(read_i32_be(message.properties, at + 1))
    return _require_near(DELAY, _milliseconds(DELAY, header(message.properties, DELAY)))


def as_delayed(message: Message, delay_ms: i64) -> Message:
    """As in RabbitMQ's plugin, the header is negated, so that nothing delays the message again.

    An int stays one, since typed clients cast the header to what they sent.
    """
    properties = message.properties
    at = header_offset(properties, DELAY)
    if at and properties[at] == ord("I"):
        out = BytesWriter()
        out.write(properties[: at + 1])
        write_i32_be(out, i32(-delay_ms))
        out.write(properties[at + 5 :])
        return with_properties(message, out.getvalue())
    return with_header(message, DELAY, encode_value(-delay_ms))


def _milliseconds(name: bytes, value: bytes) -> i64:
    """Text is accepted, since STOMP and MQTT have nothing else."""
    letter: i64 = value[0] if len(value) else ord("V")
    if letter == ord("I"):
        return i64(read_i32_be(value, 1))
    if letter == ord("l"):
        return max(min(read_i64_be(value, 1), i64(_FAR_MS)), i64(-_FAR_MS))
    if letter == ord("V"):
        return 0
    number = decode_value(value)
    if isinstance(number, Timestamp) and name == DELIVER_AT:
        number = number.seconds * 1000
    elif isinstance(number, str) and _DIGITS.fullmatch(number):
        number = int(number)
    elif isinstance(number, float | Decimal) and math.isfinite(number):
        number = math.ceil(number)
    if isinstance(number, bool) or not isinstance(number, int):
        shown = f"'{number[:40]}'" if isinstance(number, str) else type_name(value)
        raise _invalid(name, f"expected milliseconds, got {shown}")
    return max(min(number, _FAR_MS), -_FAR_MS)


def _require_near(name: bytes, wait_ms: i64) -> i64:
    if wait_ms > DELAY_MS_MAX:
        raise _invalid(name, "it is more than ten years ahead")
    return wait_ms


def _invalid(name: bytes, problem: str) -> RefusalError:
    shown = name[1:].decode()
    refusal = precondition_failed(f"invalid header '{shown}': {problem}")
    return refusal.because("invalid_duration", max=DELAY_MS_MAX).at(f"properties.headers.{shown}")
