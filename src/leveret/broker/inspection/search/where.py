"""Parses the keys by which a request says which messages it means."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, TypeVar
from uuid import UUID

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.filters.filter import Filter
from leveret.broker.inspection.search.handles import Handle, parse_handle
from leveret.broker.inspection.times import parse_time_ms
from leveret.message.table import to_bytes

if TYPE_CHECKING:  # These load the codec of AMQP 1.0, which must not slow the broker's start.
    from leveret.broker.filters.matcher import MessageMatcher, SearchValue

READY, UNACKED, DELAYED, PARKED = "ready", "unacked", "delayed", "parked"
UNROUTABLE = "unroutable"
OUTCOMES = ("acked", "rejected", "expired", "dropped", "purged", "moved")
STATES = (READY, UNACKED, DELAYED, PARKED, UNROUTABLE, *OUTCOMES)

HEADER_PREFIX = "header."
KEYS = (
    "message_id", "correlation_id", "routing_key", f"{HEADER_PREFIX}NAME", "body", "since", "until",
    "state", "filter", "handle", "handles",
)  # fmt: skip
HANDLES_MAX = 5000

_HEADERS_MAX = 16
_TEXT_BYTES_MAX = 4096
_SECONDS_MAX = 10**11  # As milliseconds, a smaller number would be before 1974.
_NUMBER = re.compile(r"true|false|-?(0|[1-9]\d{0,19})(\.\d{1,20})?([eE][+-]?\d{1,2})?", re.ASCII)
_DATE = re.compile(r"(20\d\d)([01]\d)([0-3]\d)", re.ASCII)
_UUID = re.compile(r"(?:urn:uuid:)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)

_T = TypeVar("_T")


@dataclass(frozen=True)
class Where:
    """The conditions that a message must all meet."""

    keys: Mapping[str, object]  # As they were given.
    matcher: "MessageMatcher"
    states: frozenset[str]
    since_ms: int | None  # These two are times of day, and both are inclusive.
    until_ms: int | None
    handles: frozenset[Handle] | None
    is_strict: bool = False  # A time that may be outside `since` and `until` does not match.

    def covers(self, time_ms: int | None, slack_ms: int = 0) -> bool:
        """Return whether a time is within `since` and `until`. An unknown one is within neither.

        The true time may be up to `slack_ms` later.
        """
        if time_ms is None:
            return self.since_ms is None and self.until_ms is None
        since_ms, until_ms = self.since_ms or 0, self.until_ms
        if self.is_strict:
            return since_ms <= time_ms and (until_ms is None or time_ms + slack_ms <= until_ms)
        return since_ms <= time_ms + slack_ms and (until_ms is None or time_ms <= until_ms)

    def summary(self) -> dict[str, object]:
        """Return the keys for the audit log. What may quote a message's content is left out."""
        shown = {
            key: "..." if key in ("body", "filter") or key.startswith(HEADER_PREFIX) else value
            for key, value in self.keys.items()
            if key not in ("handle", "handles")
        }
        return shown if self.handles is None else shown | {"handles": len(self.handles)}


def parse_where(keys: Mapping[str, object], wall_ms: int) -> Where:
    """Parse the keys of a query or a JSON object. A refusal names the key that is wrong."""
    from leveret.broker.filters.fields import PropertyName
    from leveret.broker.filters.matcher import MessageMatcher

    def read(key: str, parse: Callable[[object], _T]) -> _T | None:
        try:
            return parse(keys[key]) if key in keys else None
        except RefusalError as refusal:
            detail = refusal.detail if key in refusal.detail else f"{key}: {refusal.detail}"
            raise refusal.with_detail(detail).at(key) from None

    header_keys = [key for key in keys if key.startswith(HEADER_PREFIX) and key != HEADER_PREFIX]
    for key in keys:
        if key not in KEYS and key not in header_keys:
            raise _unknown_key(key)
    if len(header_keys) > _HEADERS_MAX:
        raise precondition_failed(f"a search may name {_HEADERS_MAX} headers")
    matcher = MessageMatcher(
        message_id=read("message_id", _id),
        correlation_id=read("correlation_id", _id),
        routing_key=read("routing_key", _bytes),
        headers=[
            (PropertyName(to_bytes(key.removeprefix(HEADER_PREFIX))), wanted)
            for key in header_keys
            if (wanted := read(key, _search_value))
        ],
        body=read("body", _non_empty) or b"",
        sql=read("filter", _sql),
    )
    handles = [found for key in ("handle", "handles") if (found := read(key, _handles)) is not None]
    return Where(
        keys,
        matcher,
        states=read("state", _states) or frozenset(STATES),
        since_ms=read("since", lambda value: _time_ms("since", value, wall_ms)),
        until_ms=read("until", lambda value: _time_ms("until", value, wall_ms)),
        handles=frozenset[Handle]().union(*handles) if handles else None,
    )


def _unknown_key(key: str) -> RefusalError:
    likely = get_close_matches(key[:64], KEYS, 1)
    advice = f"did you mean {likely[0]!r}?" if likely else f"the keys are {', '.join(KEYS)}"
    return precondition_failed(f"unknown key {key[:64]!r}; {advice}").at(key[:64])


def _text(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise precondition_failed("it must be a text, a number or a boolean")
    return value if isinstance(value, str) else json.dumps(value)


def _bytes(value: object) -> bytes:
    data = to_bytes(_text(value))
    if len(data) > _TEXT_BYTES_MAX:
        raise precondition_failed(f"it may have {_TEXT_BYTES_MAX} bytes")
    return data


def _non_empty(value: object) -> bytes:
    """Refuse an empty value, such as that of an unset variable in a script."""
    if value == "":
        raise precondition_failed("it must not be empty")
    return _bytes(value)


def _search_value(value: object) -> "SearchValue":
    from leveret.broker.filters.matcher import SearchValue

    data, text = _bytes(value), _text(value)
    number = json.loads(text) if _NUMBER.fullmatch(text) else None
    match = _UUID.fullmatch(text)
    uuid = UUID(match[1]) if match else None
    return SearchValue(data, number, uuid.bytes if uuid else b"", str(uuid or "").encode())


def _id(value: object) -> "SearchValue":
    _non_empty(value)
    return _search_value(value)


def _sql(value: object) -> Filter:
    from leveret.broker.filters.parser import parse_filter

    if not isinstance(value, str):  # `true` would be a condition that every message meets.
        raise precondition_failed("it must be a text")
    return parse_filter(value)


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else list(_text(value).split(","))


def _states(value: object) -> frozenset[str]:
    states = frozenset(map(_text, _items(value)))
    if not states or not states.issubset(STATES):
        refusal = precondition_failed(f"state must be among {', '.join(STATES)}")
        raise refusal.because("not_a_choice", choices=", ".join(STATES))
    return states


def _handles(value: object) -> frozenset[Handle]:
    items = _items(value)
    if len(items) > HANDLES_MAX:
        raise precondition_failed(f"a request may have {HANDLES_MAX} handles")
    return frozenset(map(parse_handle, items))


def _time_ms(name: str, value: object, wall_ms: int) -> int:
    """Parse a time. A number counts seconds since 1970, or milliseconds if it is too large."""
    text = _text(value)
    if date := _DATE.fullmatch(text):  # As seconds, it would be in 1970 and before every message.
        text = "-".join(date.groups())
    if not re.fullmatch(r"\d{1,15}(\.\d+)?", text, re.ASCII):
        return parse_time_ms(name, text, wall_ms)
    return int(float(text) * 1000 if float(text) < _SECONDS_MAX else float(text))
