"""What MQTT needs of the other nodes of a cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from mypy_extensions import mypyc_attr

from leveret.broker.queue.queue import Queue
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.protocols.mqtt.realm import Realm


@mypyc_attr(allow_interpreted_subclasses=True)
class Neighbours(ABC):
    @abstractmethod
    def spread_retained(self, realm: Realm, key: bytes) -> Future:
        """Done when the change is on disk on every node that can be reached, and on most."""

    @abstractmethod
    def gather_retained(self) -> Future:
        """Done when this node has the changes that those nodes have made so far."""

    @abstractmethod
    def are_in_step(self) -> bool:
        """Whether every node has had all changes for a while, so a removal can be forgotten."""

    @abstractmethod
    def is_caught_up(self) -> bool:
        """Whether a change that is stamped now would win over all that were acknowledged."""

    @abstractmethod
    def ask_if_connected(self, realm: Realm, client_id: str, tell: Callable[[bool], None]) -> None:
        """To any node. `tell` is not called once the realm has stopped."""

    @abstractmethod
    def release_share(self, realm: Realm, name: str) -> None:
        """This node's last member has left. End it, unless another node has one."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Claim(ABC):
    """One connection's way to its session, which may be on any node."""

    @abstractmethod
    def make(self, realm: Realm, client_id: str) -> Future:
        """Done when the session is to be on this node. Otherwise the connection is taken away."""

    @abstractmethod
    def end(self) -> None:
        """The connection has its session, or never will."""


def commits_elsewhere(queue: Queue) -> bool:
    """Otherwise what it takes shares a journal batch with MQTT's own rows."""
    return not queue.is_local() or queue.is_replicated
