"""The direct exchange type."""

from typing import final

from mypy_extensions import i64

from leveret.broker.binding import Binding, Matcher
from leveret.message.message import Message


@final
class DirectMatcher(Matcher):
    """Matches the bindings whose key equals the routing key."""

    def __init__(self) -> None:
        # Most keys have one binding. Sparing it a dict saves memory and cache misses.
        self._by_key: dict[str, Binding | dict[Binding, None]] = {}

    def add(self, binding: Binding) -> None:
        bound = self._by_key.get(binding.key)
        if bound is None:
            self._by_key[binding.key] = binding
        elif isinstance(bound, Binding):
            self._by_key[binding.key] = {bound: None, binding: None}
        else:
            bound[binding] = None

    def remove(self, binding: Binding) -> None:
        bound = self._by_key[binding.key]
        if isinstance(bound, Binding) or len(bound) == 1:
            del self._by_key[binding.key]
        else:
            del bound[binding]

    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        bound = self._by_key.get(key)
        if isinstance(bound, Binding):
            found.append(bound)
        elif bound is not None:
            for binding in bound:
                found.append(binding)
        return 1
