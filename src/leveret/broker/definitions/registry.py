"""Where a node of a cluster sends a change of definitions, in place of making it.

Each node makes the change once the cluster has agreed on it. The `Future` of a call is done when
all have, and fails if the change is refused or no agreement can be had.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from leveret.broker.records import AdminRecord, QueueRecord
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.broker.binding import Binding
    from leveret.broker.definitions.vhost import VirtualHost
    from leveret.broker.queue.queue import Queue
    from leveret.broker.routing.exchange import Exchange
    from leveret.broker.session.client import Client


class DefinitionRegistry(Protocol):
    def put(self, record: AdminRecord) -> Future: ...

    def delete(self, record: AdminRecord) -> Future: ...

    def declare_queue(
        self, record: QueueRecord, durable: bool, owner: Client | None, is_generated: bool
    ) -> Queue:
        """Unless it can be made at once, this raises `NotYetError` until it exists."""

    def announce(self, queue: Queue) -> Future:
        """Tell the others of a queue behind direct reply-to."""

    def delete_queue(self, queue: Queue, if_empty: bool) -> Future: ...

    def delete_unused_queue(self, queue: Queue) -> Future | None:
        """Delete a queue by auto-delete or `x-expires`. None if that is put off."""

    def declare_exchange(self, vhost: VirtualHost, exchange: Exchange) -> Future: ...

    def delete_exchange(
        self, vhost: VirtualHost, exchange: Exchange, if_unused: bool
    ) -> Future: ...

    def bind(self, vhost: VirtualHost, binding: Binding) -> Future: ...

    def unbind(self, vhost: VirtualHost, binding: Binding) -> Future: ...

    def note_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        """An auto-delete exchange has lost its last binding."""

    def settled(self) -> Future:
        """Done when every node has made the changes that this one has."""
