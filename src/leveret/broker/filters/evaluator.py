"""The filter that evaluates a parsed expression."""

from typing import final

from mypy_extensions import i64

from leveret.broker.filters.expression import Expression
from leveret.broker.filters.fields import MessageFields
from leveret.broker.filters.filter import Filter
from leveret.message.message import Message


@final
class ExpressionFilter(Filter):
    """Points its expression at one message after another."""

    def __init__(
        self, key: str, condition: Expression, *, steps: i64, passes: i64, reads_clock: bool
    ) -> None:
        super().__init__(key, steps=steps, passes=passes, reads_clock=reads_clock)
        self._condition = condition
        self._fields = MessageFields()

    def matches(self, message: Message, wall_ms: i64) -> bool:
        self._fields.open_message(message)
        return self._evaluate(wall_ms)

    def matches_encoded(self, data: bytes, at: i64, end: i64, wall_ms: i64) -> bool:
        self._fields.open_encoded(data, at, end)
        return self._evaluate(wall_ms)

    def _evaluate(self, wall_ms: i64) -> bool:
        fields = self._fields
        fields.wall_ms = wall_ms
        value = self._condition.evaluate(fields)
        fields.close()
        return isinstance(value, bool) and value
