"""Turns the filters of a link's source into the arguments of a consumer or of a queue.

Every filter is applied, or the link is refused. So the answer to an attach echoes the whole set.
"""

from collections.abc import Mapping
from typing import Final

from leveret.broker.errors import RefusalError
from leveret.broker.filters.arguments import ADMISSION_FILTERS, CONSUMER_FILTERS
from leveret.broker.filters.lexer import Dialect, quoted
from leveret.broker.filters.parser import parse_filter
from leveret.broker.filters.property_filters import application_properties_sql, properties_sql
from leveret.broker.stream import arguments as stream
from leveret.message.amqp10.reading import I64_MAX
from leveret.message.amqp10.types import Array, Described, Timestamp
from leveret.message.table import Fields, encode_value
from leveret.protocols.amqp10.errors import INVALID_FIELD, NOT_IMPLEMENTED, AmqpError

_FILTERS_MAX: Final = 16

_SQL: Final = "amqp:sql-filter"
_PROPERTIES: Final = "amqp:properties-filter"
_APPLICATION_PROPERTIES: Final = "amqp:application-properties-filter"
_SELECTOR: Final = "apache.org:selector-filter:string"
_OFFSET: Final = "rabbitmq:stream-offset-spec"
_VALUES: Final = "rabbitmq:stream-filter"
_MATCH_UNFILTERED: Final = "rabbitmq:stream-match-unfiltered"
_NAMES_BY_CODE: Final[dict[int, str]] = {
    0x120: _SQL,
    0x173: _PROPERTIES,
    0x174: _APPLICATION_PROPERTIES,
    0x468C_0000_0003: "apache.org:no-local-filter:list",
    0x468C_0000_0004: _SELECTOR,
}
# These are link properties. They may be filters too, for the clients that can set nothing else.
_NAMES: Final = (stream.CONSUMER_NAME, stream.FORMER_NAME)
_STREAM_PROPERTIES: Final = (*_NAMES, stream.OFFSET_TRACKING, stream.SINGLE_ACTIVE)


class LinkFilters:
    """What a receiver has asked for in its source's filters and in its link's properties."""

    def __init__(self, filter_set: object, link_properties: object) -> None:
        """Refuse a filter that is unknown or invalid."""
        self._sql: list[str] = []  # Conditions, all of which must hold.
        self._selectors: list[str] = []
        self._for_stream: Fields = {}
        filters = {} if filter_set is None else _as_map("filter set", filter_set)
        if len(filters) > _FILTERS_MAX:
            raise AmqpError(INVALID_FIELD, f"a source may have {_FILTERS_MAX} filters")
        for key, value in filters.items():
            if isinstance(value, Described):
                self._add(_name_of(value.descriptor), value.value)
            elif value is not None:  # Some clients leave the descriptor out.
                self._add(str(key), value)
        properties = link_properties if isinstance(link_properties, dict) else {}
        # A queue resumes by itself, so these ask nothing of it. A shovel gives them to any source.
        self._ignored_by_queues = {*_NAMES, stream.OFFSET_TRACKING}
        self._ignored_by_queues -= self._for_stream.keys()
        for name in _STREAM_PROPERTIES:
            if properties.get(name) is not None:
                self._add(name, properties[name])

    def consumer_arguments(self, *, is_stream: bool) -> Fields:
        """Return the arguments for a consumer of a queue or a stream."""
        if not is_stream and self._for_stream.keys() - self._ignored_by_queues:
            problem = "only a stream has offsets, filter values and named consumers"
            raise AmqpError(NOT_IMPLEMENTED, f"the source is not a stream: {problem}")
        return (self._for_stream if is_stream else {}) | self._conditions(CONSUMER_FILTERS)

    def queue_arguments(self) -> Fields:
        """Return the arguments for the queue of a subscription. Its consumer then needs none."""
        self.consumer_arguments(is_stream=False)
        return self._conditions(ADMISSION_FILTERS)

    def _conditions(self, names: tuple[str, str]) -> Fields:
        return {
            name: encode_value(texts[0] if len(texts) == 1 else f"({') AND ('.join(texts)})")
            for name, texts in zip(names, (self._sql, self._selectors), strict=True)
            if texts
        }

    def _add(self, name: str, value: object) -> None:
        try:
            if name == _SQL:
                self._sql.append(_checked(_as_text(name, value), Dialect.SQL))
            elif name == _SELECTOR:
                if text := _as_text(name, value).strip():
                    self._selectors.append(_checked(text, Dialect.JMS))
            elif name == _PROPERTIES:
                self._sql += properties_sql(_as_map(name, value))
            elif name == _APPLICATION_PROPERTIES:
                self._sql += application_properties_sql(_as_map(name, value))
            else:
                self._add_for_stream(*_stream_argument(name, value))
        except AmqpError:
            raise
        except RefusalError as refusal:
            raise AmqpError(INVALID_FIELD, refusal.detail) from None

    def _add_for_stream(self, argument: str, value: object) -> None:
        starts = (stream.STREAM_OFFSET, stream.STREAM_TIMESTAMP_MS)
        rivals = starts if argument in starts else (argument,)
        if any(rival in self._for_stream for rival in rivals):
            raise AmqpError(INVALID_FIELD, f"the link gives '{rivals[0]}' twice")
        self._for_stream[argument] = encode_value(value)


def _stream_argument(name: str, value: object) -> tuple[str, object]:
    """Return the consumer argument that means the same as a filter. The stream checks it."""
    if name == _OFFSET:
        if isinstance(value, Timestamp):
            return stream.STREAM_TIMESTAMP_MS, int(value)
        if isinstance(value, int) and not isinstance(value, bool):
            return stream.STREAM_OFFSET, min(int(value), I64_MAX)
        return stream.STREAM_OFFSET, _as_text(name, value, "an offset, a timestamp or a string")
    if name == _VALUES:
        items = value.items if isinstance(value, Array) else value
        values = items if isinstance(items, list) else [items]
        return stream.STREAM_FILTER, [_as_text(name, item, "strings") for item in values]
    if name in _NAMES:
        return name, _as_text(name, value)
    if name not in (_MATCH_UNFILTERED, *_STREAM_PROPERTIES):
        raise AmqpError(NOT_IMPLEMENTED, f"the filter {quoted(name)} is not supported")
    if not isinstance(value, bool):
        raise _wrong_type(name, "a boolean")
    return stream.MATCH_UNFILTERED if name == _MATCH_UNFILTERED else name, value


def _name_of(descriptor: object) -> str:
    if isinstance(descriptor, int):
        return _NAMES_BY_CODE.get(descriptor, hex(descriptor))
    return str(descriptor)


def _checked(text: str, dialect: Dialect) -> str:
    """Parse a condition alone, so that it cannot change those that it is joined with."""
    parse_filter(text, dialect)
    return text


def _as_text(name: str, value: object, expected: str = "a string") -> str:
    if isinstance(value, bytes):  # As older releases of Proton send a selector.
        return value.decode(errors="replace")
    if not isinstance(value, str):
        raise _wrong_type(name, expected)
    return str(value)


def _as_map(name: str, value: object) -> Mapping[object, object]:
    if not isinstance(value, dict):
        raise _wrong_type(name, "a map without repeated keys")
    return value


def _wrong_type(name: str, expected: str) -> AmqpError:
    return AmqpError(INVALID_FIELD, f"'{name}' must have {expected}")
