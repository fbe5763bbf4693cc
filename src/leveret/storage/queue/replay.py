"""Rebuilds the backlogs and definitions from the catalog's rows and the journal's batches.

Invariant: an operation is applied exactly once. A subqueue's row states the index up to which it
includes the queue's log, and replay skips the subqueue's operations up to that index.
"""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from leveret.storage.catalog.definitions import DefinitionChanges
from leveret.storage.catalog.rows import (
    DEFINITION_PREFIX,
    SEGMENT_PREFIX,
    SUBQUEUE_PREFIX,
    decode_segment,
    decode_subqueue,
)
from leveret.storage.errors import DamageError
from leveret.storage.journal.operations import (
    ARRIVAL,
    DEFINE,
    DELIVER,
    DROP,
    ENQUEUE,
    MESSAGE,
    REMOVE,
    STREAM,
    UNDEFINE,
    OperationCursor,
)
from leveret.storage.queue.arrivals import UNKNOWN
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.state import QueueResources
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.segment import Segment


@final
class Replay:
    """Fills `backlogs` and `definitions`: call `restore`, `apply` for each batch, then `finish`."""

    def __init__(
        self,
        resources: QueueResources,
        backlogs: dict[int, Backlog],
        changes: DefinitionChanges,
        on_stream_change: Callable[[int, bytes], None],
    ) -> None:
        self._on_stream_change = on_stream_change
        self._resources = resources
        self._changes = changes
        self.backlogs = backlogs
        self.definitions: dict[str, bytes] = {}
        # These count the bytes of transient messages that a crash kept from becoming durable.
        self.miscounted: dict[Subqueue, None] = {}
        self._checkpointed: dict[Subqueue, int] = {}  # The index in each subqueue's row.
        # The subqueue of the last operation, which the next one usually shares.
        self._subqueue: Subqueue | None = None
        self._subqueue_checkpointed: i64 = 0
        self._arrived_ms: i64 = UNKNOWN  # In the last ARRIVAL. Earlier formats have none.

    def restore(self, rows: dict[str, bytes]) -> None:
        """Load the catalog's rows. They must be in order of key, which puts segments last."""
        for key, value in rows.items():
            if key.startswith(DEFINITION_PREFIX):
                self.definitions[key.removeprefix(DEFINITION_PREFIX)] = value
            elif key.startswith(SUBQUEUE_PREFIX):
                row = decode_subqueue(value)
                backlog = self._backlog(row.queue_id)
                subqueue = Subqueue(backlog, row.subqueue, row.next_position)
                subqueue.delivered_until = row.delivered_until
                subqueue.durable_bytes = row.durable_bytes
                subqueue.restore_runs(row.arrivals)
                backlog.subqueues[row.subqueue] = subqueue
                backlog.index = max(backlog.index, i64(row.index))
                self._checkpointed[subqueue] = row.index
            elif key.startswith(SEGMENT_PREFIX):
                segment_row = decode_segment(value)
                segment = Segment(segment_row.first, segment_row.file_id)
                segment.restore(segment_row, self._resources.bodies)
                subqueue = self._backlog(segment_row.queue_id).subqueue(segment_row.subqueue)
                subqueue.open_segment_list().add_segment(segment)

    def apply(self, batch: bytes, file: str, offset: int) -> None:
        """Apply one batch. `file` and `offset` locate it for the `DamageError` of a bad one."""
        cursor = OperationCursor(batch, self._resources.bodies)
        try:
            while cursor.advance():
                if cursor.code == DEFINE or cursor.code == UNDEFINE:
                    self._define(cursor.definition_key, cursor.definition_value)
                elif cursor.code == DROP:
                    self._backlog(cursor.queue_id).drop()
                    self._subqueue = None
                elif cursor.code == ARRIVAL:
                    self._arrived_ms = cursor.operation.arrived_ms
                elif cursor.code == STREAM:
                    self._on_stream_change(cursor.queue_id, cursor.stream_change)
                elif cursor.code != MESSAGE:
                    self._apply_to_subqueue(cursor)
        except (IndexError, OverflowError, ValueError) as error:
            problem = f"a batch passes its checksum, but makes no sense ({error})"
            raise DamageError(file, offset, problem) from error
        self._resources.memory.page_out_now()

    def finish(self, *, stopped_cleanly: bool) -> None:
        """Put the backlogs to use. After an unclean stop, any message may have been delivered."""
        for backlog in self.backlogs.values():
            backlog.is_journaled = True
            for subqueue in backlog.subqueues.values():
                subqueue.finish_replay()
                if subqueue.ready and not stopped_cleanly:
                    subqueue.delivered_until = subqueue.next_position
                    subqueue.mark_dirty()

    def _backlog(self, queue_id: i64) -> Backlog:
        backlog = self.backlogs.get(queue_id)
        if backlog is None:
            backlog = Backlog(self._resources, self.backlogs, queue_id, durable=True)
            backlog.is_journaled = False
            self.backlogs[queue_id] = backlog
        return backlog

    def _define(self, key: str, value: bytes | None) -> None:
        if value is None:
            self.definitions.pop(key, None)
        else:
            self.definitions[key] = value
        self._changes.add(key, value)

    def _apply_to_subqueue(self, cursor: OperationCursor) -> None:
        operation, subqueue = cursor.operation, self._subqueue
        if (
            subqueue is None
            or subqueue.key != operation.key
            or subqueue.backlog.id != cursor.queue_id
        ):
            subqueue = self._subqueue = self._backlog(cursor.queue_id).subqueue(operation.key)
            self._subqueue_checkpointed = self._checkpointed.get(subqueue, 0)
        if operation.code == ENQUEUE and cursor.message is None:
            raise ValueError("an operation enqueues no message")
        # On a follower, a DELIVER repeats the previous index. Applying one twice is harmless.
        if cursor.index < self._subqueue_checkpointed or (
            cursor.index == self._subqueue_checkpointed and operation.code != DELIVER
        ):
            return
        subqueue.backlog.index = max(subqueue.backlog.index, cursor.index)
        subqueue.mark_dirty()
        if operation.code == REMOVE:
            if operation.durable_bytes > subqueue.durable_bytes:
                self.miscounted[subqueue] = None
            subqueue.replay_removed(operation.position, operation.end, operation.durable_bytes)
        elif operation.code == DELIVER:
            subqueue.replay_deliveries(operation.position, operation.deliveries)
        # A repair that has lost a subqueue's row knows its positions, but not its index.
        elif operation.position >= subqueue.next_position:
            assert cursor.message is not None
            subqueue.next_position = operation.position
            subqueue.push_at(
                self._arrived_ms,
                cursor.message,
                operation.deadline_ms,
                durable=True,
                deliveries=operation.deliveries,
            )
