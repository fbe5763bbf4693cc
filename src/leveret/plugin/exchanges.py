"""Exchange types that work with decoded values."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from leveret.plugin.messages import Message


@dataclass(frozen=True, eq=False)
class Binding:
    destination: str  # The name of a queue or an exchange.
    key: str
    arguments: dict[str, Any]


class ExchangeType(ABC):
    """One is made for each exchange, and again at every start.

    Others are made only to check a declaration, so making one should change nothing elsewhere.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        """May refuse the declaration."""
        self.arguments = arguments
        self._bindings: dict[Binding, None] = {}

    @property
    def bindings(self) -> Collection[Binding]:
        return self._bindings.keys()

    def bind(self, binding: Binding) -> None:
        """May refuse it."""
        self._bindings[binding] = None

    def unbind(self, binding: Binding) -> None:
        del self._bindings[binding]

    @abstractmethod
    def route(self, message: Message) -> Iterable[Binding]:
        """The bindings that the message follows. May refuse it."""
