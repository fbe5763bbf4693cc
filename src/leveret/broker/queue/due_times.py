"""The headers by which a publisher says when a message is due."""

import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Final, final

from librt.strings import BytesWriter, read_i32_be, read_i64_be, write_i32_be
from mypy_extensions import i32, i64

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.message.lookup import header, header_offset, with_header, with_properties
from leveret.message.message import DELAY, DELIVER_AFTER, DELIVER_AT, Message
from leveret.message.table import Timestamp, decode_value, encode_value, type_name
from leveret.runtime.scheduler import Scheduler

DELAY_MS_MAX: Final = 3653 * 24 * 3600 * 1000  # Any ten years.

_FAR_MS: Final = 1 << 60
_DIGITS: Final = re.compile(r"[+-]?[0-9]{1,30}")


@final
class DueTime:
    """When a message is due: a reading of the broker's clock, or a time of day.

    A time of day moves with the wall clock if that is set. A delay does not.
    """

    def __init__(self, ms: i64, *, is_wall_clock: bool) -> None:
        self.ms = ms
        self.is_wall_clock = is_wall_clock

    def on_broker_clock(self, scheduler: Scheduler) -> i64:
        if not self.is_wall_clock:
            return self.ms
        return max(self.ms - scheduler.wall_clock.ahead_ms, scheduler.now_ms)


def take_due_time(
    message: Message, scheduler: Scheduler, *, was_accepted: bool = False
) -> tuple[Message, DueTime | None]:
    """Return the message without `x-deliver-after` and `x-deliver-at`, and the later time.

    A message that `was_accepted` by an earlier call is not refused, even if the clock was set back.
    """
    due: DueTime | None = None
    value = header(message.properties, DELIVER_AFTER)
    if len(value):
        wait_ms = _require_near(DELIVER_AFTER, _milliseconds(DELIVER_AFTER, value))
        if wait_ms < 0:
            raise _invalid(DELIVER_AFTER, f"{wait_ms} is negative")
        due = DueTime(scheduler.now_ms + wait_ms, is_wall_clock=False)
        message = with_header(message, DELIVER_AFTER, b"")
    value = header(message.properties, DELIVER_AT)
    if len(value):
        at_ms = max(_milliseconds(DELIVER_AT, value), i64(0))
        wait_ms = at_ms - scheduler.wall_ms()
        if not was_accepted:
            _require_near(DELIVER_AT, wait_ms)
        if due is None or scheduler.now_ms + wait_ms > due.ms:
            due = DueTime(at_ms, is_wall_clock=True)
        message = with_header(message, DELIVER_AT, b"")
    return message, due


def take_retry_time(message: Message, wait_ms: i64, scheduler: Scheduler) -> tuple[Message, int]:
    """Return a requeued message and its wait, which its consumer may have set by `x-deliver-at`."""
    value = header(message.properties, DELIVER_AT)
    if not len(value):
        return message, wait_ms
    with suppress(RefusalError):  # The message is already given back, so it gets the usual wait.
        wait_ms = _require_near(DELIVER_AT, _milliseconds(DELIVER_AT, value) - scheduler.wall_ms())
    return with_header(message, DELIVER_AT, b""), max(wait_ms, i64(0))


def delay_of(message: Message) -> i64:
    """Return a message's `x-delay`. A delayed exchange holds it only if that is positive."""
    at = header_offset(message.properties, DELAY)
    if at and message.properties[at] == ord("I"):
        return i64(read_i32_be(message.properties, at + 1))
    return _require_near(DELAY, _milliseconds(DELAY, header(message.properties, DELAY)))


def with_negated_delay(message: Message, delay_ms: i64) -> Message:
    """Return the message with `x-delay` negated, so that no exchange delays it again.

    RabbitMQ's plugin does the same. A 32-bit value keeps its type, since typed clients cast the
    header to what they sent.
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
    """Decode a time header. Text is accepted, since STOMP and MQTT have nothing else."""
    type_tag: i64 = value[0] if len(value) else ord("V")
    if type_tag == ord("I"):
        return i64(read_i32_be(value, 1))
    if type_tag == ord("l"):
        return max(min(read_i64_be(value, 1), i64(_FAR_MS)), i64(-_FAR_MS))
    if type_tag == ord("V"):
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
