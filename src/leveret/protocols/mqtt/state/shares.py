"""Shared subscriptions (`$share/NAME/FILTER`). Each is a queue, deleted with its last member."""

from functools import partial
from typing import final

from leveret.broker.events.actor import BROKER
from leveret.protocols.mqtt.state.context import StateContext
from leveret.runtime.future import Future


@final
class SharedSubscriptions:
    """Counts the sessions on this node that belong to each shared subscription, by queue name."""

    def __init__(self, context: StateContext) -> None:
        self._context = context
        self._table = context.tables.shares
        self._members: dict[str, int] = {}

    def has_members(self, name: str) -> bool:
        return name in self._members

    def join(self, name: str) -> None:
        if name not in self._members:
            self._table.put(name.encode(), True)
        self._members[name] = self._members.get(name, 0) + 1

    def leave(self, name: str) -> None:
        self._members[name] -= 1
        if not self._members[name]:
            del self._members[name]
            self._release(name)

    def forget(self, name: str) -> None:
        """Stop counting a member whose session goes on under another leader."""
        self._members[name] -= 1
        if not self._members[name]:
            del self._members[name]
            self._table.delete(name.encode())

    def release_unused(self) -> None:
        """Release the stored subscriptions that no session has joined again after a restart."""
        for key in self._table.all_keys():
            if key.decode() not in self._members:
                self._release(key.decode())

    def _release(self, name: str) -> None:
        """Forget a subscription, and delete its queue unless another node has a member."""
        context = self._context
        is_used = context.coordinator.has_member_elsewhere(
            context.vhost.name, name, partial(self._is_unused, name)
        )
        is_used.then(partial(self._finish_release, name, is_used))

    def _is_unused(self, name: str) -> bool:
        return self._context.is_running() and name not in self._members

    def _finish_release(self, name: str, is_used: Future[bool]) -> None:
        if name not in self._members:
            self._table.delete(name.encode())
            vhost = self._context.vhost
            queue = vhost.queues.get(name)
            if queue is not None and not is_used.result():
                vhost.delete_queue(queue, BROKER.because("its last MQTT subscriber has left"))
