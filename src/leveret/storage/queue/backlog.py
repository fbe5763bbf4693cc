"""All the messages of one queue."""

from __future__ import annotations

from typing import final

from mypy_extensions import i64

from leveret.runtime.future import Future, do_nothing
from leveret.storage.entry import TAKEN, QueueEntry
from leveret.storage.queue.state import BacklogState, QueueResources
from leveret.storage.queue.subqueue import Subqueue


@final
class Backlog(BacklogState):
    """One queue's subqueues, by key. A dropped backlog removes itself from `all_backlogs`."""

    def __init__(
        self,
        resources: QueueResources,
        all_backlogs: dict[int, Backlog],
        queue_id: i64,
        *,
        durable: bool,
    ) -> None:
        super().__init__(resources, queue_id, durable=durable)
        self._all_backlogs = all_backlogs
        self.subqueues: dict[int, Subqueue] = {}
        self.last_followed_ms: i64 = 0  # When this replica last applied another leader's entry.
        self.dropped = False
        self._position_floor: i64 = 0  # The first position of a new subqueue.

    def subqueue(self, key: i64) -> Subqueue:
        """Return the subqueue with that key, and create it if there is none."""
        subqueue = self.subqueues.get(key)
        if subqueue is None:
            subqueue = self.subqueues[key] = Subqueue(self, key, self._position_floor)
        return subqueue

    def committed(self) -> Future:
        """Return a future that is done when the log so far is committed: on one node, synced."""
        replicator = self.replicator
        return self.resources.journal.committed() if replicator is None else replicator.committed()

    def fetch(self, entries: list[QueueEntry]) -> Future:
        """Read the messages of taken entries from disk. Only the first one's subqueue is read."""
        subqueue = entries[0].subqueue
        assert isinstance(subqueue, Subqueue)
        wanted = [entry for entry in entries if entry.subqueue is subqueue and entry.state == TAKEN]
        return subqueue.open_segment_list().fetch(wanted)

    def raise_position_floor(self, floor: i64) -> None:
        """Number later operations and messages from at least `floor`, as a new leader does."""
        self.index, self._position_floor = max(self.index, floor), max(self._position_floor, floor)
        for subqueue in self.subqueues.values():
            subqueue.next_position = max(subqueue.next_position, floor)

    def clear_position_floor(self) -> None:
        """Let new subqueues start at 0, since another leader may send older positions for them."""
        self._position_floor = 0

    def can_drop(self, subqueue: Subqueue) -> bool:
        """Return whether a subqueue is empty for good.

        Until its removals are committed, another leader may bring its messages back.
        """
        replicator = self.replicator
        return subqueue.is_empty() and (replicator is None or replicator.has_committed(subqueue))

    def drop_subqueue(self, subqueue: Subqueue) -> None:
        """Remove a subqueue for which `can_drop` holds. Its positions are never reused."""
        self._position_floor = max(self._position_floor, subqueue.next_position)
        del self.subqueues[subqueue.key]
        subqueue.drop()

    def drop(self) -> None:
        """Remove all messages, taken ones included, because the queue is deleted."""
        if self.dropped:
            return
        self.dropped = True
        if self.is_journaled:
            self.resources.writer.drop(self.id)
        for subqueue in self.subqueues.values():
            subqueue.drop()
        self.subqueues = {}
        if self._all_backlogs.get(self.id) is self:
            del self._all_backlogs[self.id]
            if self.resources.on_backlog_dropped is not None:
                self.resources.on_backlog_dropped(self.id)
        self.on_progress = self.on_damage = do_nothing
        self.notify_progress()
