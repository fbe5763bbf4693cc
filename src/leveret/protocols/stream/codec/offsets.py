"""Reads the offset specification of Subscribe, ConsumerUpdate and ResolveOffsetSpec."""

from leveret.broker.stream.start import FIRST, OFFSET, TIMESTAMP, Start
from leveret.protocols.stream.codec.codes import FrameError
from leveret.protocols.stream.codec.fields import Fields

_NONE = 0
_VALUE_MAX = 1 << 60  # Beyond every offset and time.


def read_optional_start(fields: Fields) -> Start | None:
    kind = _NONE if fields.is_at_end() else fields.unsigned(2)
    if kind == OFFSET:
        return Start(kind, min(fields.unsigned(8), _VALUE_MAX))
    if kind == TIMESTAMP:
        return Start(kind, max(0, min(fields.signed(8), _VALUE_MAX)))
    if kind > TIMESTAMP:
        raise FrameError(f"{kind} is no type of offset")
    return Start(kind) if kind >= FIRST else None


def read_start(fields: Fields) -> Start:
    start = read_optional_start(fields)
    if start is None:
        raise FrameError("the type of offset is missing")
    return start
