"""The fanout exchange type."""

from typing import final

from mypy_extensions import i64

from leveret.broker.binding import Binding, Matcher
from leveret.message.message import Message


@final
class FanoutMatcher(Matcher):
    """Matches every binding."""

    def __init__(self) -> None:
        self._bindings: dict[Binding, None] = {}

    def reads_keys(self) -> bool:
        return False

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]

    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        for binding in self._bindings:
            found.append(binding)
        return 1
