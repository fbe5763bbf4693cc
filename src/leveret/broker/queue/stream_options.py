"""Parses the arguments that only a stream has into `StreamOptions`."""

import re
from typing import Final, final

from leveret.broker.arguments import Arguments
from leveret.storage.stream.resources import SEGMENT_BYTES_MAX

# A policy may set these, each without its "x-".
STREAM_POLICY_ARGUMENTS: Final = (
    "x-max-length-bytes",
    "x-max-age",
    "x-stream-max-segment-size-bytes",
    "x-stream-filter-size-bytes",
    "x-initial-cluster-size",
)
# A redeclare of a stream must agree on these.
STREAM_ARGUMENTS: Final = (*STREAM_POLICY_ARGUMENTS, "x-single-active-consumer")

SEGMENT_BYTES_DEFAULT: Final = 500_000_000
FILTER_BYTES_MIN: Final = 16
FILTER_BYTES_MAX: Final = 255

_AGE: Final = re.compile(r"([0-9]{1,18})([YMDhms])")
_DAY_MS: Final = 86_400_000
_UNIT_MS: Final = {
    "Y": 365 * _DAY_MS,
    "M": 30 * _DAY_MS,
    "D": _DAY_MS,
    "h": 3_600_000,
    "m": 60_000,
    "s": 1000,
}
# Higher limits are taken as these, so that sums with them fit in 64 bits.
_AGE_MS_MAX: Final = 1000 * 365 * _DAY_MS
_BYTES_MAX: Final = 1 << 60


@final
class StreamOptions:
    """A stream's retention and layout. Making one refuses any argument that is invalid."""

    def __init__(self, arguments: Arguments) -> None:
        size = arguments.non_negative_integer("x-max-length-bytes")
        self.bytes_max = None if size is None else min(size, _BYTES_MAX)
        age = arguments.text("x-max-age")
        self.age_ms_max = None if age is None else parse_age_ms(age)
        if age is not None and self.age_ms_max is None:
            problem = "invalid_max_age; give a number above 0 and one of Y, M, D, h, m and s"
            raise arguments.invalid("x-max-age", problem)
        self.segment_bytes_max = _integer_within(
            arguments, "x-stream-max-segment-size-bytes", 0, SEGMENT_BYTES_MAX
        )
        self.filter_bytes = _integer_within(
            arguments, "x-stream-filter-size-bytes", FILTER_BYTES_MIN, FILTER_BYTES_MAX
        )
        # How many copies a new stream gets. None is one on every node.
        self.initial_cluster_size = arguments.non_negative_integer("x-initial-cluster-size", False)


def parse_age_ms(text: str) -> int | None:
    """Return an age such as "7D" in milliseconds, or None if the text is no age."""
    match = _AGE.fullmatch(text)
    if match is None:
        return None
    return min(int(match[1]) * _UNIT_MS[match[2]], _AGE_MS_MAX) or None


def _integer_within(arguments: Arguments, name: str, least: int, most: int) -> int | None:
    number = arguments.non_negative_integer(name)
    if number is not None and not least <= number <= most:
        refusal = arguments.invalid(name, f"it must be from {least} to {most}")
        if number < least:
            raise refusal.because("too_small", min=least)
        raise refusal.because("too_large", max=most)
    return number
