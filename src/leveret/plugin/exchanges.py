"""The interface for exchange types that work with decoded values."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from leveret.plugin.messages import Message


@dataclass(frozen=True, eq=False)
class Binding:
    """A binding from the plugin's exchange to a queue or another exchange."""

    destination: str  # The name of a queue or an exchange.
    key: str
    arguments: dict[str, Any]


class ExchangeType(ABC):
    """The routing logic of one exchange. An instance is made for each exchange at every start.

    Instances are also made merely to check a declaration, so making one should have no side effect.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Take the exchange's arguments. Raise `RefusalError` to refuse the declaration."""
        self.arguments = arguments
        self._bindings: dict[Binding, None] = {}

    @property
    def bindings(self) -> Collection[Binding]:
        return self._bindings.keys()

    def bind(self, binding: Binding) -> None:
        """Add a binding. Raise `RefusalError` to refuse it."""
        self._bindings[binding] = None

    def unbind(self, binding: Binding) -> None:
        del self._bindings[binding]

    @abstractmethod
    def route(self, message: Message) -> Iterable[Binding]:
        """Return the bindings that a message follows.

        Raise `RefusalError` to refuse the message.
        """
