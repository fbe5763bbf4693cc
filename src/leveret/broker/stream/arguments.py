"""Parses the arguments of an AMQP or STOMP consumer of a stream into `ReadOptions`."""

from typing import Final, final

from leveret.broker.arguments import Arguments
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.stream_options import parse_age_ms
from leveret.broker.stream.start import NEXT, OFFSET, TIMESTAMP, Start
from leveret.broker.stream.start_text import NAMED_STARTS
from leveret.message.table import Timestamp, decode_value, is_integer, split_array, type_name
from leveret.storage.stream.chunk import stored_filter_value

STREAM_OFFSET: Final = "x-stream-offset"
STREAM_TIMESTAMP_MS: Final = "x-stream-timestamp-ms"  # AMQP 0-9-1's timestamps are in seconds.
STREAM_FILTER: Final = "x-stream-filter"
MATCH_UNFILTERED: Final = "x-stream-match-unfiltered"
OFFSET_TRACKING: Final = "x-stream-automatic-offset-tracking"
CONSUMER_NAME: Final = "x-stream-consumer-name"
FORMER_NAME: Final = "x-stream-former-consumer-name"
SINGLE_ACTIVE: Final = "x-single-active-consumer"

_GENERATED_TAG: Final = "amq.ctag-"


@final
class ReadOptions:
    """Where a consumer begins, what it skips, and under which name its offset is stored."""

    def __init__(self, queue: Queue, tag: str, table: bytes) -> None:
        arguments = Arguments(table, queue.description())
        self.start = _start(arguments, queue.scheduler.wall_ms())
        self.filter_values = _filter_values(arguments)  # None lets every message through.
        self.match_unfiltered = _flag(arguments, MATCH_UNFILTERED)
        is_one_group = queue.options.single_active_consumer
        self.is_single_active = _flag(arguments, SINGLE_ACTIVE) or is_one_group
        # The next active consumer can only begin where the last has stopped if that is stored.
        self.tracks_offset = self.is_single_active or _flag(arguments, OFFSET_TRACKING)
        name = arguments.short_text(CONSUMER_NAME)
        if not name and is_one_group:
            name = queue.name
        if not name and self.tracks_offset and (not tag or tag.startswith(_GENERATED_TAG)):
            problem = "a stored offset needs this name, or a consumer tag that the client chooses"
            raise arguments.invalid(CONSUMER_NAME, problem).because("required")
        self.name = name or tag
        self.former_name = arguments.short_text(FORMER_NAME) or ""


def _start(arguments: Arguments, now_ms: int) -> Start:
    time_ms = arguments.integer(STREAM_TIMESTAMP_MS)
    if time_ms is not None:
        return Start(TIMESTAMP, time_ms)
    encoded = arguments.fields.get(STREAM_OFFSET)
    if encoded is None:
        return Start(NEXT)
    value = decode_value(encoded)
    if isinstance(value, int) and is_integer(encoded):
        return Start(OFFSET, value)
    if isinstance(value, Timestamp):
        return Start(TIMESTAMP, value.seconds * 1000)
    if isinstance(value, str):
        if value in NAMED_STARTS:
            return Start(NAMED_STARTS[value])
        age_ms = parse_age_ms(value)
        if age_ms is not None:
            return Start(TIMESTAMP, now_ms - age_ms)
    raise arguments.invalid(
        STREAM_OFFSET,
        "invalid_stream_offset_arg; give first, last, next, an offset, a timestamp or an age"
        " such as 2h",
    )


def _filter_values(arguments: Arguments) -> list[bytes] | None:
    encoded = arguments.fields.get(STREAM_FILTER)
    if encoded is None:
        return None
    items = split_array(encoded) if type_name(encoded) == "array" else [encoded]
    if not all(type_name(item) == "longstr" for item in items):
        refusal = arguments.invalid(STREAM_FILTER, "it must be a string or an array of strings")
        raise refusal.because("wrong_type", expected="string")
    return [stored_filter_value(item[5:]) for item in items]


def _flag(arguments: Arguments, name: str) -> bool:
    """Read a boolean, which may also be given as the text "true" or "false"."""
    value = decode_value(arguments.fields.get(name, b"V"))
    return value == "true" if value in ("true", "false") else arguments.flag(name, False)
