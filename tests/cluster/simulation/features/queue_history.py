"""A queue's history has every durable message that has left it, and is the same on all replicas."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import LABEL, NEVER, require


class QueueHistory(Feature):
    chance = 0.2

    def __init__(self, world, random):
        super().__init__(world, random)
        self._is_trimmed = random.random() < 0.3
        world.storage_limits.setdefault("stream_tail_bytes", random.choice([2000, 1 << 20]))

    def configure(self, queue):
        queue.arguments["x-history"] = "1h"
        if self._is_trimmed:
            queue.arguments["x-history-bytes"] = 8000

    def check(self, queue):
        if queue.lost_all_replicas or queue.deleted_at < NEVER or queue.may_delete_itself:
            return
        copies = [node.history_of(queue.name) for node in self.world.nodes.values()]
        copies = [copy for copy in copies if copy is not None]
        for leader in [copy for copy in copies if copy.is_leader]:
            for copy in copies:
                self._check_equal(queue, leader, copy)
            has_given_way = self.world.reached["fault: full_disk"] > 0
            if leader.is_queue_empty and not self._is_trimmed and not has_given_way:
                self._check_complete(queue, leader.records)

    def _check_equal(self, queue, leader, other):
        offsets = range(max(leader.start, other.start), min(leader.committed, other.committed))
        ours, theirs = (
            [record for record in copy.records if record.offset in offsets]
            for copy in (leader, other)
        )
        require(ours == theirs, "the replicas of {} differ in their histories", queue)
        self.world.reached["history records compared"] += len(ours) * (other is not leader)

    def _check_complete(self, queue, records):
        labels = [LABEL.match(record.body) for record in records if record.body]
        recorded = {int(label[1]) for label in labels if label}
        sizes_in_files = {record.size for record in records if record.body is None}
        for copy in queue.delivered_copies():
            message = copy.message
            is_durable = queue.is_replicated or message.properties["delivery_mode"] == 2
            if is_durable and copy.ready_by < NEVER and not copy.is_moved:
                is_there = message.number in recorded or len(message.body) in sizes_in_files
                require(is_there, "{} has left, and is not in the history", copy)
                self.world.reached["history records found"] += 1
