"""A leader's attempt to bring one follower in step, and to keep it so.

The follower says how far its subqueues reach. It is sent the live messages beyond that, then which
positions are live, and from then on every entry. So no log is kept for a follower that is away.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from leveret.cluster.replication.protocol.messages import (
    Ack,
    Cursors,
    Entry,
    Final,
    Hello,
    Operations,
    Part,
    Ready,
)
from leveret.cluster.replication.protocol.throttle import PART_BYTES

if TYPE_CHECKING:
    from leveret.cluster.replication.protocol.leader import Leader


class FollowerSession:
    def __init__(self, leader: Leader, node: str, number: int) -> None:
        self._leader = leader
        self._around = leader.around
        self.node = node
        self.number = number
        self.copy_id: int | None = None
        self.sent: int | None = None  # The last index. None until it is in step.
        self.acked = -1
        self.is_deferring = False
        self.keeps_pace = False  # In step, and it has once acknowledged an entry promptly.
        self.progress_at = self._around.now()
        self._cursors: Cursors = {}
        self._parts = 0  # Being read, or sent and not taken.
        self._final_bytes = 0  # Likewise.
        self._has_ended = False
        self._lap = (0, 0.0)  # An index, and since when its ack has been awaited.
        self.greet()

    def greet(self) -> None:
        """A node that had not yet heard of the queue needs this twice."""
        if self.copy_id is None:
            leader = self._leader
            hello = Hello(leader.epoch, self.number, leader.inherited, leader.replica.revision)
            self._around.send(self.node, hello)

    def owes_progress(self) -> bool:
        return self.sent is None or self.acked < self.sent

    def on_ready(self, ready: Ready) -> None:
        if self.copy_id is None:
            self.copy_id, self._cursors = ready.copy_id, dict(ready.cursors)
            self.is_deferring = ready.copy_id in self._leader.counted()
            self.progress_at = self._around.now()
            self._go_on()

    def on_took(self) -> None:
        self._parts -= 1
        self.progress_at = self._leader.throttle.progress_at[self.node] = self._around.now()
        self._leader.throttle.give_back(self.node, PART_BYTES)

    def on_ack(self, ack: Ack) -> None:
        if ack.copy_id != self.copy_id or ack.index <= self.acked or self.sent is None:
            return
        now = self._leader.throttle.progress_at[self.node] = self._around.now()
        self.acked, self.progress_at = ack.index, now
        if not self.keeps_pace and ack.index >= self._lap[0]:
            self.keeps_pace = now - self._lap[1] < self._leader.replica.timing.follower / 4
            self._lap = self.sent, now
        if self._final_bytes:
            size, self._final_bytes = self._final_bytes, 0
            self._leader.throttle.give_back(self.node, size)

    def send_entry(self, index: int, operations: Operations) -> None:
        if self.sent is not None and index > self.sent:
            if self.acked >= self.sent:
                self.progress_at = self._around.now()
            leader, previous, self.sent = self._leader, self.sent, index
            entry = Entry(leader.epoch, self.number, previous, index, leader.commit, operations)
            self._around.send(self.node, entry)

    def end(self) -> None:
        self._has_ended = True
        size = self._parts * PART_BYTES + self._final_bytes
        self._parts = self._final_bytes = 0
        self._leader.throttle.give_back(self.node, size)

    def _go_on(self) -> None:
        if not self._has_ended:
            self._leader.copy.between_entries(self._send_more)

    def _send_more(self) -> None:
        if self._has_ended:
            return
        leader = self._leader
        remainder = leader.copy.remainder(self._cursors)
        size = PART_BYTES if remainder is None else len(remainder.operations.data)
        self._around.request_ticks()
        if not leader.throttle.take(self.node, size, self._go_on, is_urgent=self.is_deferring):
            return
        if remainder is not None:
            self.sent, self.progress_at = remainder.index, self._around.now()
            self._lap, self._final_bytes = (self.sent, self.progress_at), size
            self._around.send(self.node, Final(leader.epoch, self.number, remainder))
        else:
            if not self._parts:
                self.progress_at = self._around.now()
            self._parts += 1
            leader.copy.read(self._cursors, self._send_part)

    def _send_part(self, operations: Operations) -> None:
        if not self._has_ended:
            part = Part(self._leader.epoch, self.number, operations, self.is_deferring)
            self._around.send(self.node, part)
            self._go_on()
