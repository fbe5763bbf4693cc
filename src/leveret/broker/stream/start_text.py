"""Parses a point in a stream, as an operator writes it."""

from datetime import datetime

from leveret.broker.errors import precondition_failed
from leveret.broker.queue.stream_options import parse_age_ms
from leveret.broker.stream.start import FIRST, LAST, NEXT, OFFSET, TIMESTAMP, Start

NAMED_STARTS = {"first": FIRST, "last": LAST, "next": NEXT}

_FORMS = "first, last, next, an offset, an age such as 2h, or a time such as 2026-05-01T12:00Z"


def parse_start(text: str, now_ms: int) -> Start:
    """Parse a name, an offset, an age, or an ISO 8601 time that has a time zone."""
    if text in NAMED_STARTS:
        return Start(NAMED_STARTS[text])
    if text.isascii() and text.isdigit() and len(text) <= 19:
        return Start(OFFSET, int(text))
    age_ms = parse_age_ms(text)
    if age_ms is not None:
        return Start(TIMESTAMP, now_ms - age_ms)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise precondition_failed(f"{text[:64]!r} is no point in a stream; give {_FORMS}") from None
    if time.tzinfo is None:
        raise precondition_failed(f"{text!r} needs a time of day and a zone, as in T12:00Z")
    return Start(TIMESTAMP, round(time.timestamp() * 1000))
