"""Uses a stream inside a broker, by the calls that the stream protocol makes."""

import struct

from leveret.broker.errors import RefusalError
from leveret.broker.events.actor import BROKER
from leveret.broker.stream.groups import GroupMember
from leveret.runtime.future import Future

_DATA_SECTION = b"\x00\x53\x75\xb0"


class StreamAccess:
    """One stream on one process. A request raises ConnectionError if its outcome is unknown."""

    def __init__(self, process, name):
        self.process = process
        self._name = name

    async def append(self, publisher, bodies_by_id):
        data = b"".join(
            struct.pack(">QI4sI", key, len(body) + 8, _DATA_SECTION, len(body)) + body
            for key, body in bodies_by_id.items()
        )
        await self._ask("append", publisher, data, 0, len(bodies_by_id), False)

    async def try_append(self, publisher, bodies_by_id):
        """Return whether the append was confirmed."""
        try:
            await self.append(publisher, bodies_by_id)
        except ConnectionError:
            return False
        return True

    async def publisher_sequence(self, name):
        return await self._ask("publisher_sequence", name)

    async def store_offset(self, name, offset):
        await self._ask("store_offset", name, offset)

    async def stored_offset(self, name):
        return await self._ask("stored_offset", name)

    async def tracking(self):
        return await self._ask("tracking")

    async def truncate(self, before):
        await self._ask("truncate", before, BROKER)

    async def join(self, member):
        await self._run(lambda stream: stream.join(member))

    async def leave(self, member):
        await self._run(lambda stream: stream.leave(member))

    async def add_replica(self, node):
        await self._maintain("add_replica", node)

    async def remove_replica(self, node):
        await self._maintain("remove_replica", node)

    async def hand_over(self, node):
        await self._maintain("hand_over", node)

    async def force_promote(self, node):
        await self._maintain("force_promote", node)

    def copy(self):
        """Return the start, the end and the tracking of the copy that the node reads, or None."""
        log = self._stream().log
        if log is None:
            return None
        publishers = {name: mark.id for name, mark in log.tracking.publishers.items()}
        ends = log.start_offset, log.committed_offset, log.end_offset
        return *ends, dict(log.tracking.offsets), publishers

    def fetched_bytes(self):
        """Return how much the node's readers hold of what the leader has sent."""
        return sum(reader.fetched_bytes for reader in self._stream().readers)

    def replica_state(self):
        """Return what the node's copy records of its last log entry."""
        return self._stream().log.replica_state

    def _stream(self):
        queue = self.process.broker.vhosts["/"].queues.get(self._name)
        return queue and queue.stream

    async def _ask(self, method, *arguments):
        return await self._run(lambda stream: getattr(stream.leader, method)(*arguments))

    async def _maintain(self, command, node):
        await self._on_process(
            lambda stream: getattr(self.process.cluster.maintenance, command)(
                stream.queue, node.name
            )
        )

    async def _run(self, action):
        return await self._on_process(
            lambda stream: self.process.wait(action(stream) or Future(done=True))
        )

    async def _on_process(self, action):
        process = self.process

        async def run():
            process.scheduler.read_clock()
            try:
                stream = self._stream()
                return stream and [await action(stream)]
            except RefusalError:
                return None

        outcome = await process.run(run) if process and process.is_serving() else None
        if not outcome:
            raise ConnectionError
        return outcome[0]


class Member(GroupMember):
    """A single active consumer, which takes a while to stop."""

    def __init__(self, process, partition, stop_ms, on_activated):
        super().__init__("group", partition)
        self.process = process
        self.is_delivering = False
        self._stop_ms = stop_ms
        self._on_activated = on_activated

    def is_running(self):
        return not self.process.is_halted() and not self.process.loop.is_frozen

    def activate(self):
        self.is_delivering = True
        self._on_activated(self)

    def deactivate(self):
        stopped = self.process.scheduler.sleep(self._stop_ms)
        stopped.then(lambda: setattr(self, "is_delivering", False))
        return stopped
