"""Bindings, what they lead to, and the interface by which an exchange type matches them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, final

from mypy_extensions import i64, mypyc_attr

from leveret.message.message import Message
from leveret.message.table import comparable, split_table
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.broker.definitions.policies import EffectivePolicy
    from leveret.broker.routing.exchange import Exchange


class Destination:
    """A queue or an exchange."""

    def __init__(self, record_id: i64, name: str, stored: bool) -> None:
        self.id = record_id
        self.name = name
        self.stored = stored  # It outlives a restart.
        self.deleted = False
        self.committed: Future | None = None  # Of its definition.
        self.policy: EffectivePolicy | None = None
        self.inbound_bindings: dict[Binding, None] = {}
        self.last_routing_id: i64 = 0  # The last routing that reached it.


@final
class Binding:
    def __init__(
        self, record_id: i64, source: Exchange, destination: Destination, key: str, arguments: bytes
    ) -> None:
        self.id = record_id
        self.source = source
        self.destination = destination
        self.key = key
        self.arguments = arguments
        self.committed: Future | None = None

    def is_stored(self) -> bool:
        return self.source.stored and self.destination.stored

    def identity(self) -> object:
        fields = split_table(self.arguments)
        arguments = tuple([(name, comparable(fields[name])) for name in sorted(fields)])
        return (self.destination, self.key, arguments)


@mypyc_attr(allow_interpreted_subclasses=True)
class Matcher(ABC):
    """An exchange type. It raises nothing but `RefusalError`, and `remove` not even that."""

    def reads_keys(self) -> bool:
        return True

    def reads_headers(self) -> bool:
        """If not, the same key always finds the same bindings."""
        return False

    @abstractmethod
    def add(self, binding: Binding) -> None:
        """May refuse it, and then changes nothing."""

    @abstractmethod
    def remove(self, binding: Binding) -> None: ...

    @abstractmethod
    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        """Add every matching binding; repeats do no harm.

        Returns how many steps that took beyond what it found, so that one client's costly routing
        can be made to give way to others.
        """
