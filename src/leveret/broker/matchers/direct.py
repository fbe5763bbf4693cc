from typing import final

from mypy_extensions import i64

from leveret.broker.binding import Binding, Matcher
from leveret.message.message import Message


@final
class DirectMatcher(Matcher):
    def __init__(self) -> None:
        self._by_key: dict[str, dict[Binding, None]] = {}

    def add(self, binding: Binding) -> None:
        self._by_key.setdefault(binding.key, {})[binding] = None

    def remove(self, binding: Binding) -> None:
        bindings = self._by_key[binding.key]
        del bindings[binding]
        if not bindings:
            del self._by_key[binding.key]

    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        bindings = self._by_key.get(key)
        if bindings is not None:
            for binding in bindings:
                found.append(binding)
        return 1
