"""Keeps this node's copy of a queue the same as its leader's."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from leveret.cluster.replication.protocol.interfaces import Copy
from leveret.cluster.replication.protocol.messages import (
    Ack,
    Entry,
    Fenced,
    Final,
    FromLeader,
    Hello,
    Lost,
    Part,
    Ready,
    Took,
)

if TYPE_CHECKING:
    from leveret.cluster.replication.protocol.member import GroupMember


def _session_of(hello: Hello) -> tuple[int, int]:
    return hello.epoch, hello.session


class Follower:
    def __init__(self, replica: GroupMember) -> None:
        self._replica = replica
        self._around = replica.around
        self.copy: Copy | None = None  # The one that the session fills.
        self._leader = ""
        self._session = (-1, 0)  # The epoch, and the number.
        self._index: int | None = None  # Of the last entry, once it is in step.
        self._early: tuple[str, Hello] | None = None  # From an epoch that etcd has not shown yet.
        self._diverged: set[int] = set()
        self._alarmed_epoch = -1

    def receive(self, node: str, message: FromLeader) -> None:
        copy = self.copy
        if self.is_fenced_off(message.epoch):
            self._around.send(node, Fenced(self._replica.highest_epoch()))
        elif isinstance(message, Hello):
            self._on_hello(node, message)
        elif copy is None or (message.epoch, message.session) != self._session:
            return
        elif isinstance(message, Entry):
            self._on_entry(copy, message)
        elif isinstance(message, Part):
            copy.add(message.operations, message.is_deferred)
            copy.sync(partial(self._around.send, node, Took(*self._session)))
        else:
            self._on_final(copy, message)

    def is_fenced_off(self, epoch: int) -> bool:
        return epoch < self._replica.highest_epoch()

    def on_group(self) -> None:
        if self._session[0] < self._replica.group.epoch or self._replica.group.needs_recovery:
            self.end_session()
        early, self._early = self._early, None
        if early is not None:
            self.receive(*early)

    def on_link(self, node: str) -> None:
        """The leader may have noticed first, and this may end the session that it began then."""
        if node == self._leader:
            self.end_session()
            if self._around.is_up(node):
                self._around.send(node, Lost(*self._session))

    def on_leading(self) -> None:
        """What the listed copy has is now right by definition."""
        self.end_session()
        self._diverged.clear()

    def end_session(self) -> None:
        if self.copy is not None:
            self.copy.forget_deferred()
        self.copy = self._index = None

    def give_up(self) -> None:
        """Have the leader begin again."""
        if self.copy is not None:
            self._around.send(self._leader, Lost(*self._session))
            self.end_session()

    def _on_hello(self, node: str, hello: Hello) -> None:
        replica, group = self._replica, self._replica.group
        replica.hear_of(hello.epoch, hello.revision)
        if (
            hello.epoch > group.epoch
            or self._around.node not in group.nodes
            or group.needs_recovery
        ):
            if self._early is None or _session_of(self._early[1]) < _session_of(hello):
                self._early = node, hello
            return
        if _session_of(hello) <= self._session:
            return
        if hello.inherited < replica.commit < group.floor:
            if self._alarmed_epoch < hello.epoch:
                self._alarmed_epoch = hello.epoch
                self._around.alarm(f"node '{node}' leads without entries that were committed")
            return
        self.end_session()
        self._leader, self._session = node, _session_of(hello)
        self.copy = copy = self._choose_copy(hello.epoch)
        copy.raise_fence(hello.epoch)  # Durable before any ack, which waits for a later sync.
        replica.discard_spare_copies()
        self._around.send(node, Ready(*self._session, copy.id, copy.cursors()))

    def _choose_copy(self, epoch: int) -> Copy:
        """One that is listed is kept until its replacement is, since it may be the last."""
        replica, group = self._replica, self._replica.group
        usable = [
            copy
            for copy in replica.copies
            if not copy.is_retired
            and copy.id not in self._diverged
            and copy.fence >= group.forced_epoch
            # It may lack any amount, and a listed copy's parts wait in memory.
            and not (copy.is_restored and copy.id in group.in_sync)
        ]
        begun = [copy for copy in usable if copy.fence == epoch]  # It may be listed by now.
        listed = [copy for copy in usable if copy.id in group.in_sync]
        return (begun or listed or usable)[-1] if usable else replica.create_copy()

    def _on_final(self, copy: Copy, final: Final) -> None:
        remainder = final.remainder
        if remainder.index >= copy.index and copy.reconcile(remainder):
            self._acknowledge(copy, remainder.index)
        else:
            self._diverged.add(copy.id)
            self.give_up()

    def _on_entry(self, copy: Copy, entry: Entry) -> None:
        is_listed = copy.id in self._replica.group.in_sync
        if entry.previous != self._index or (
            not is_listed and self._around.is_overloaded(self._around.node)
        ):
            self.give_up()
            return
        copy.apply(entry.index, entry.operations)
        self._replica.commit = max(self._replica.commit, entry.commit)
        self._acknowledge(copy, entry.index)

    def _acknowledge(self, copy: Copy, index: int) -> None:
        self._index = index
        copy.sync(partial(self._send_ack, self._leader, copy, Ack(*self._session, copy.id, index)))

    def _send_ack(self, leader: str, copy: Copy, ack: Ack) -> None:
        if copy is self.copy and (ack.epoch, ack.session) == self._session:
            self._around.send(leader, ack)
