"""Parses `x-history` and `x-history-bytes` into `HistoryOptions`."""

from typing import Final, final

from leveret.broker.arguments import Arguments
from leveret.broker.queue.stream_options import parse_age_ms
from leveret.message.table import value_in

HISTORY_ARGUMENTS: Final = ("x-history", "x-history-bytes")

_BYTES_DEFAULT: Final = 1 << 30
_BYTES_MAX: Final = 1 << 60  # A higher limit is taken as this, so that sums fit in 64 bits.


@final
class HistoryOptions:
    """How long a queue keeps the messages that have left it, and in how much space."""

    def __init__(self, age_ms_max: int, bytes_max: int) -> None:
        self.age_ms_max = age_ms_max
        self.bytes_max = bytes_max


def read_history(arguments: Arguments) -> HistoryOptions | None:
    """Parse the arguments of a history. Return None if there is none, and refuse a bad one."""
    bytes_max = arguments.non_negative_integer("x-history-bytes", False) or _BYTES_DEFAULT
    duration = value_in(arguments.fields, "x-history")
    if isinstance(duration, str):
        age_ms = parse_age_ms(duration.replace("d", "D"))
        if age_ms is None:
            problem = "give a number above 0 and one of s, m, h, D, M and Y, such as '1h'"
            raise arguments.invalid("x-history", problem)
    else:
        age_ms = arguments.duration_ms("x-history", False)
    return None if age_ms is None else HistoryOptions(age_ms, min(bytes_max, _BYTES_MAX))
