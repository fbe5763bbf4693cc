"""Remembers the buffer queues that this node's shovels have bound to their source exchanges.

Each is stored until it has been cleaned up, so that neither a restart nor an outage of the source
leaves one behind to fill up.
"""

import contextlib
from functools import partial
from hashlib import sha256

from msgspec import msgpack

from leveret.broker.errors import RefusalError
from leveret.broker.records import ParameterRecord
from leveret.plugins.shovel.cleanup import QueueCleanup, ShovelVersion
from leveret.plugins.shovel.connecting import ShovelContext
from leveret.plugins.shovel.declaring import buffer_queue_for, buffer_queue_of
from leveret.plugins.shovel.validation import runnable_definition

_STATE_NAMESPACE = "shovel.queue"
_Row = tuple[ParameterRecord, str]  # The parameter, and the name of its queue.


class BufferQueues:
    """The stored list of buffer queues, each with the version of the shovel that declared it."""

    def __init__(self, context: ShovelContext) -> None:
        self._context = context
        self._broker = context.runtime.broker
        # Keyed by the shovel's vhost and name, and then by the key of the row.
        self.by_shovel: dict[tuple[str, str], dict[bytes, ShovelVersion]] = {}

    def restore(self, records: list[ParameterRecord]) -> None:
        """Load the stored list when the broker starts. `records` are its shovels."""
        for vhost in self._broker.vhosts:
            for row in list(self._broker.plugin_state.records_of(vhost, _STATE_NAMESPACE).values()):
                record, queue = msgpack.decode(row.value, type=_Row)
                if version := self.version_of(record):
                    self.remember(ShovelVersion(record, version.definition, queue))
        for record in records:
            self._inherit(record)

    def _inherit(self, record: ParameterRecord) -> None:
        """Remember a shovel's queue from the cluster that this broker has left, until it connects.

        Another node may have run the shovel, and then only that node has stored the queue's name.
        """
        owner, known = record.former_owner, self.by_shovel.get((record.vhost, record.name), {})
        if not isinstance(owner, str) or (current := self.version_of(record)) is None:
            return
        if not any(current.has_queue_of(version) for version in known.values()):
            queue = buffer_queue_for(owner, current.definition, record)
            self.remember(ShovelVersion(record, current.definition, queue))

    def version_of(self, record: ParameterRecord) -> ShovelVersion | None:
        """Parse a shovel's parameter. Return None if the shovel may not run."""
        with contextlib.suppress(RefusalError):
            definition = runnable_definition(record)
            return ShovelVersion(
                record, definition, buffer_queue_of(definition, record, self._broker)
            )
        return None

    def remember(self, version: ShovelVersion) -> None:
        """Store a version's buffer queue, if it has one."""
        if version.queue is None:
            return
        record, state = version.record, self._broker.plugin_state
        key = sha256(ascii((version.queue, version.source_addresses())).encode()).digest()
        self.by_shovel.setdefault((record.vhost, record.name), {})[key] = version
        row = state.records_of(record.vhost, _STATE_NAMESPACE).get(key)
        value = msgpack.encode((record, version.queue))
        if row is None or row.value != value:
            state.put(record.vhost, _STATE_NAMESPACE, key, value)

    def cleanups(
        self, shovel: tuple[str, str], current: ShovelVersion | None
    ) -> list[QueueCleanup]:
        """Return a clean-up for each of a shovel's buffer queues other than its current one."""
        found = []
        for key, version in list(self.by_shovel.get(shovel, {}).items()):
            if current is not None and current.has_queue_of(version):
                self.remember(current)  # Its password or its destination may be new.
            else:
                forget = partial(self._forget, shovel, key)
                found.append(QueueCleanup(version, current, self._context, forget))
        return found

    def _forget(self, shovel: tuple[str, str], key: bytes) -> None:
        self._broker.plugin_state.delete(shovel[0], _STATE_NAMESPACE, key)
        del self.by_shovel[shovel][key]
        if not self.by_shovel[shovel]:
            del self.by_shovel[shovel]
