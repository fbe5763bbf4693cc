"""Reads the filter in a consumer's or a queue's arguments, which is how it reaches other nodes."""

from typing import Final

from leveret.broker.arguments import Arguments
from leveret.broker.errors import RefusalError
from leveret.broker.filters.filter import Conjunction, Filter
from leveret.message.table import split_table

# Each pair names a SQL filter and a JMS selector. A message must match both.
CONSUMER_FILTERS: Final = ("x-sql-filter", "x-jms-selector")
ADMISSION_FILTERS: Final = ("x-admit-sql-filter", "x-admit-jms-selector")


def read_filter(arguments: Arguments, names: tuple[str, str]) -> Filter | None:
    """Return the filter in a pair of arguments. As in JMS, an empty selector is none."""
    sql = _parse(arguments, names[0], is_selector=False)
    selector = _parse(arguments, names[1], is_selector=True)
    return Conjunction(sql, selector) if sql and selector else sql or selector


def size_without_filter(table: bytes) -> int:
    """Return how many bytes a consumer's arguments have, apart from the text of its filter."""
    fields = split_table(table)
    return len(table) - sum(len(fields.get(name, b"")) for name in CONSUMER_FILTERS)


def _parse(arguments: Arguments, name: str, *, is_selector: bool) -> Filter | None:
    text = arguments.text(name)
    if text is None or (is_selector and not text):
        return None
    from leveret.broker.filters.lexer import Dialect
    from leveret.broker.filters.parser import parse_filter

    try:
        return parse_filter(text, Dialect.JMS if is_selector else Dialect.SQL)
    except RefusalError as refusal:
        invalid = arguments.invalid(name, refusal.detail)
        raise invalid.because(refusal.cause, **refusal.parameters) from None
