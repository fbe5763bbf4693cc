"""Where a node of a cluster sends a change of definitions, in place of making it.

Each node makes the change once the cluster has agreed on it. The `Pending` of a call is done when
all have, and fails if the change is refused or no agreement can be had.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from leveret.broker.records import QueueRecord, Setting
from leveret.runtime.pending import Pending

if TYPE_CHECKING:
    from leveret.broker.binding import Binding
    from leveret.broker.client import Client
    from leveret.broker.exchange import Exchange
    from leveret.broker.queue import Queue
    from leveret.broker.vhost import VirtualHost


class Registry(Protocol):
    def put(self, record: Setting) -> Pending: ...

    def delete(self, record: Setting) -> Pending: ...

    def declare_queue(
        self, record: QueueRecord, durable: bool, owner: Client | None, is_generated: bool
    ) -> Queue:
        """Unless it can be made at once, this raises `NotYetError` until it exists."""

    def announce(self, queue: Queue) -> Pending:
        """Tell the others of a queue behind direct reply-to."""

    def delete_queue(self, queue: Queue, if_empty: bool) -> Pending: ...

    def delete_unused_queue(self, queue: Queue) -> Pending | None:
        """Delete a queue by auto-delete or `x-expires`. None if that is put off."""

    def declare_exchange(self, vhost: VirtualHost, exchange: Exchange) -> Pending: ...

    def delete_exchange(
        self, vhost: VirtualHost, exchange: Exchange, if_unused: bool
    ) -> Pending: ...

    def bind(self, vhost: VirtualHost, binding: Binding) -> Pending: ...

    def unbind(self, vhost: VirtualHost, binding: Binding) -> Pending: ...

    def note_unused(self, vhost: VirtualHost, exchange: Exchange) -> None:
        """An auto-delete exchange has lost its last binding."""

    def settled(self) -> Pending:
        """Done when every node has made the changes that this one has."""
