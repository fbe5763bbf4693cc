"""Where a reader begins in a stream."""

from typing import Final, final

from mypy_extensions import i64

# The kinds of start, numbered as in the stream protocol.
FIRST: Final = 1
LAST: Final = 2  # The first message of the last chunk.
NEXT: Final = 3  # The first message that is committed from now on.
OFFSET: Final = 4  # An offset beyond either end of the stream stands for that end.
TIMESTAMP: Final = 5  # The first chunk that was written at or after that time.

_VALUE_MAX: Final = (1 << 62) - 1


@final
class Start:
    """A kind of start, with its offset or its time of day in milliseconds."""

    def __init__(self, kind: i64, value: int = 0) -> None:
        self.kind = kind
        self.value: i64 = max(0, min(value, _VALUE_MAX))
