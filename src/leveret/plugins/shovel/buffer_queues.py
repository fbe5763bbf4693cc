"""The queues that this node's shovels have bound at their sources.

Each is stored until it has been cleaned up, so neither a restart nor an outage of its source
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
from leveret.plugins.shovel.declaring import buffer_queue_name, buffer_queue_of
from leveret.plugins.shovel.worker import runnable_definition

_OWNER = "shovel.queue"
_Row = tuple[ParameterRecord, str]  # The parameter, and the name of its queue.


class BufferQueues:
    def __init__(self, surroundings: ShovelContext) -> None:
        self._surroundings = surroundings
        self._broker = surroundings.runtime.broker
        # By the shovel's vhost and name, and then by the key of the row.
        self.by_shovel: dict[tuple[str, str], dict[bytes, ShovelVersion]] = {}

    def restore(self, records: list[ParameterRecord]) -> None:
        """`records` are the shovels that the broker starts with."""
        for vhost in self._broker.vhosts:
            for row in list(self._broker.plugin_state.records_of(vhost, _OWNER).values()):
                record, queue = msgpack.decode(row.value, type=_Row)
                if version := self.version_of(record):
                    self.remember(ShovelVersion(record, version.definition, queue))
        if self._broker.node_record.joined_at:
            return
        # An earlier release stored no rows, and this broker may have founded a cluster since.
        for version in filter(None, map(self.version_of, records)):
            queue_when_single = buffer_queue_name(
                self._broker.id, version.definition, version.record
            )
            self.remember(ShovelVersion(version.record, version.definition, queue_when_single))

    def version_of(self, record: ParameterRecord) -> ShovelVersion | None:
        """None if the shovel may not run."""
        with contextlib.suppress(RefusalError):
            definition = runnable_definition(record)
            return ShovelVersion(
                record, definition, buffer_queue_of(definition, record, self._broker)
            )
        return None

    def remember(self, version: ShovelVersion) -> None:
        if version.queue is None:
            return
        record, state = version.record, self._broker.plugin_state
        key = sha256(ascii((version.queue, version.source_addresses())).encode()).digest()
        self.by_shovel.setdefault((record.vhost, record.name), {})[key] = version
        row, value = (
            state.records_of(record.vhost, _OWNER).get(key),
            msgpack.encode((record, version.queue)),
        )
        if row is None or row.value != value:
            state.put(record.vhost, _OWNER, key, value)

    def cleanups(
        self, shovel: tuple[str, str], current: ShovelVersion | None
    ) -> list[QueueCleanup]:
        """One for each queue of that shovel other than its current one."""
        found = []
        for key, version in list(self.by_shovel.get(shovel, {}).items()):
            if current is not None and current.has_queue_of(version):
                self.remember(current)  # Its password or its destination may be new.
            else:
                forget = partial(self._forget, shovel, key)
                found.append(QueueCleanup(version, current, self._surroundings, forget))
        return found

    def _forget(self, shovel: tuple[str, str], key: bytes) -> None:
        self._broker.plugin_state.delete(shovel[0], _OWNER, key)
        del self.by_shovel[shovel][key]
        if not self.by_shovel[shovel]:
            del self.by_shovel[shovel]
