"""Counts the paths that a run reaches, so that a test can tell it reaches them all."""

from itertools import chain

from leveret.broker.queue.features.groups import Groups
from leveret.broker.queue.local.local_queue import feature_of
from leveret.storage.layout import BODIES, CATALOG, JOURNAL, SEGMENTS
from leveret.storage.subqueue_keys import DEDUPLICATION_SUBQUEUES, DELAY_SUBQUEUE, RETRY_SUBQUEUE

PATHS = (
    "page out",
    "read-ahead",
    "checkpoint",
    "journal rotation",
    "journal file reused",
    "compaction",
    "deadline index",
    "body file written",
    "body file read",
    "journal tail cut",
    "held dead letter",
    "parked message",
    "publishers blocked",
    "commit over several turns",
    "removal over several turns",
    "checkpoint beside an open batch",
    "crash with a batch held open",
    "crash in recovery",
    "crash in a checkpoint",
    "crash in a clean stop",
    "clean stop",
    "power cut",
    "kill",
)
FEATURE_PATHS = (
    "delay on disk",
    "retry on disk",
    "delayed exchange on disk",
    "keys on disk",
    "keys copied",
    "group on disk",
    "stuck group",
    "duplicate",
    "key used anew",
    "cancellation",
    "policy",
)


def _has_paged_out(subqueue):
    return subqueue and subqueue.segment_list and subqueue.segment_list.paged_out


class PathWatcher:
    def __init__(self, reached, limits):
        self._reached = reached
        self._extent_bytes_max = 2 * limits.block_bytes + limits.inline_body_bytes_max
        self._file_ids = {}
        self.node = None

    def see_operation(self, operation, name, extent):
        folder = name.partition("/")[0]
        if self.node is None:
            self._count("journal tail cut", (operation, folder) == ("truncate", JOURNAL))
        elif operation == "write":
            is_checkpointing = not self.node.store.checkpointer.running.done
            is_page_out = folder == SEGMENTS and not is_checkpointing and self._is_over_budget()
            self._count("page out", is_page_out)
            self._count("checkpoint", name == CATALOG)
            self._count("body file written", folder == BODIES)
        elif operation == "create":
            self._count("journal rotation", folder == JOURNAL)
        elif operation == "rename":
            self._count("journal file reused", folder == JOURNAL)
        elif operation == "read":
            offset, length = extent  # Deadline indexes and compaction read from the start.
            is_long = offset and length > self._extent_bytes_max
            self._count("read-ahead", folder == SEGMENTS and is_long)
            self._count("body file read", folder == BODIES)

    def see_open_batch(self):
        node = self.node
        sessions = [session for client in node.broker.clients for session in client.sessions]
        commits = any(
            session.transaction and not session.transaction.applying.done for session in sessions
        )
        self._count("commit over several turns", commits)
        self._count("removal over several turns", not commits and node.vhost.removals.in_progress)
        self._count("checkpoint beside an open batch", not node.store.checkpointer.running.done)

    def look(self):
        node = self.node
        backlogs = node.store.backlogs.values()
        for subqueue in chain.from_iterable(backlog.subqueues.values() for backlog in backlogs):
            for segment in subqueue.segments():
                self._count(
                    "deadline index", segment.deadline_index and not segment.deadline_index.building
                )
                file_id = self._file_ids.get(segment, segment.file_id)
                self._count("compaction", file_id != segment.file_id)
                self._file_ids[segment] = segment.file_id
        queues = node.vhost.queues.values()
        self._count("held dead letter", any(queue.outgoing_count() for queue in queues))
        for queue in queues:
            subqueues = queue.backlog.subqueues
            self._count("delay on disk", _has_paged_out(subqueues.get(DELAY_SUBQUEUE)))
            self._count("retry on disk", _has_paged_out(subqueues.get(RETRY_SUBQUEUE)))
            self._count("keys on disk", _has_paged_out(subqueues.get(DEDUPLICATION_SUBQUEUES[0])))
            self._count("keys copied", DEDUPLICATION_SUBQUEUES[1] in subqueues)
            self._count(
                "group on disk",
                (groups := feature_of(queue, Groups))
                and groups.behind()
                and _has_paged_out(queue.backend.main_subqueue),
            )
        for exchange in node.vhost.exchanges.values():
            delay_queue = exchange.delay_queue
            self._count(
                "delayed exchange on disk",
                delay_queue and _has_paged_out(delay_queue.backlog.subqueues.get(DELAY_SUBQUEUE)),
            )
        self._count("parked message", node.vhost.parking.parked)
        self._count("publishers blocked", node.store.space.is_low)

    def _is_over_budget(self):
        store = self.node.store
        return store.memory.used > store.limits.message_memory_bytes

    def _count(self, path, reached):
        if reached:
            self._reached[path] += 1
