"""The metadata store as a machine on the simulated network, and what its keys say of the queues."""

import asyncio
import json
from contextlib import suppress
from functools import partial

from leveret.broker.records import decode_record
from leveret.cluster.errors import MetadataError, MetadataUnavailableError
from tests.cluster.metadata.memory import MemoryServer, MemoryStore, Snapshot

STORE = "store"

_TIMEOUT_SECONDS = 1.0
_QUEUE_KEYS = "q/%2F/"
_GROUP_KEYS = "state/"
_REVISION_BUMP = 1_000_000_000


class MetadataService:
    """The store. It reports each queue's deletion, and each change of a queue's replica group.

    A group is a dictionary with its `epoch`, `leader`, `nodes` and `in_sync`.
    """

    def __init__(self, world):
        self.machine = world.network.add_machine(STORE)
        self.server = MemoryServer(lambda: world.clock.now)
        self.generation = 0  # No request outlives a restart.
        self.stalled_watchers = []  # Machines.
        self.held_requests = None  # A list while the store is frozen.
        self._world = world
        self._names = {}  # Of the queues, by the hexadecimal id that their group's key ends in.
        self._observe()

    def stop(self):
        self.generation += 1
        self.server.stop()

    def start(self):
        self.server.start()
        self._observe()

    def freeze(self):
        self.held_requests = []

    def thaw(self, random):
        """Serve, in any order, the requests that came meanwhile. Most of them have timed out."""
        requests, self.held_requests = self.held_requests, None
        random.shuffle(requests)
        for serve in requests:
            serve()

    def restore(self, snapshot, *, is_bumped):
        """Start from a snapshot, either as etcd's guide says or at the snapshot's own revision."""
        self.generation += 1
        bump = _REVISION_BUMP * self.generation if is_bumped else 0
        self.server.restore(snapshot, bump_revision=bump, mark_compacted=is_bumped)
        self._observe()

    def wipe(self):
        self.restore(Snapshot(), is_bumped=False)

    def queue_names(self):
        keys = [key for key in self.server.entries if key.startswith(_QUEUE_KEYS)]
        return [key.removeprefix(_QUEUE_KEYS) for key in keys]

    def groups(self):
        """Return each replica group by its queue's name. A delayed exchange's goes by its id."""
        return {
            self._name_in(key): json.loads(entry.value)
            for key, entry in self.server.entries.items()
            if key.startswith(_GROUP_KEYS)
        }

    def _observe(self):
        self.server.watchers[self._on_write] = lambda: None

    def _name_in(self, group_key):
        queue_id = group_key.rpartition("/")[2].lstrip("0")
        return self._names.get(queue_id, queue_id)

    def _on_write(self, _revision, writes):
        for key, entry in writes.items():
            if key.startswith(_QUEUE_KEYS) and entry is None:
                name = key.removeprefix(_QUEUE_KEYS)
                self._world.on_queue_deleted(name, is_repair="gap" in writes)
            elif key.startswith(_QUEUE_KEYS):
                self._names[f"{decode_record(entry.value).id:x}"] = key.removeprefix(_QUEUE_KEYS)
        for key, entry in writes.items():
            if key.startswith(_GROUP_KEYS) and entry is not None:
                self._world.on_group_changed(self._name_in(key), json.loads(entry.value))
            elif key.startswith("live/"):
                self._world.trace(STORE, f"{key} is {'deleted' if entry is None else 'written'}")


class StoreConnection(MemoryStore):
    """One process's connection to the store. A request that has timed out can still arrive."""

    def __init__(self, service, network, machine):
        super().__init__(service.server)
        self._service = service
        self._network = network
        self._machine = machine
        self._loop = machine.loop

    async def request(self, call):
        network, reply = self._network, self._loop.create_future()
        if network.resets(self._machine, self._service.machine):
            await asyncio.sleep(network.latency())
            raise MetadataUnavailableError("connection refused")
        arrive = partial(self._arrive, call, reply, self._service.generation)
        network.clock.call_later(network.latency(), arrive)
        timeout = MetadataUnavailableError("no answer in time", may_have_applied=True)
        timer = self._loop.call_later(_TIMEOUT_SECONDS, _complete, reply, timeout)
        outcome = await reply
        timer.cancel()
        if isinstance(outcome, MetadataError):
            raise outcome
        return outcome

    async def deliver_event(self):
        network, service, machine = self._network, self._service, self._machine
        await asyncio.sleep(network.latency())
        while machine in service.stalled_watchers or not network.carries(service.machine, machine):
            await asyncio.sleep(0.05)
        if network.resets(machine, service.machine):
            raise MetadataUnavailableError("connection reset")

    def _arrive(self, call, reply, generation):
        network, store = self._network, self._service.machine
        if not network.carries(self._machine, store):
            if network.random.random() < 0.3:
                network.when_mended(partial(self._arrive, call, reply, generation))
            return
        if self._service.held_requests is not None:
            self._service.held_requests.append(partial(self._arrive, call, reply, generation))
            return
        outcome = MetadataUnavailableError("connection reset", may_have_applied=True)
        if generation == self._service.generation:
            try:
                outcome = call()
            except MetadataError as error:
                outcome = error
        if network.carries(store, self._machine):
            network.clock.call_later(network.latency(), self._loop.post, _complete, reply, outcome)


def _complete(reply, outcome):
    with suppress(asyncio.InvalidStateError):
        reply.set_result(outcome)
