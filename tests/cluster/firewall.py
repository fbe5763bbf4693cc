"""Proxies that can also reset connections and refuse new ones, as a firewall's REJECT does."""

import asyncio
from functools import partial

from tests.cluster.etcd import free_port
from tests.cluster.proxy import Network


class Firewall(Network):
    def __init__(self):
        super().__init__()
        self._listen = {}  # By the name of a node.
        self._listening = {}
        self._ends = []  # Of connections: who holds that end, who the other, and its writer.

    def proxy(self, name, port, caller):
        if name == "etcd":
            return super().proxy(name, port, caller)
        own_port, serve = free_port(), partial(self._serve, name, port, caller)
        self._listen[name] = partial(asyncio.start_server, serve, "127.0.0.1", own_port)
        self._run(self._reopen())
        return own_port

    def reject(self, pairs):
        """The first of each pair finds its links to the second reset, and its port closed."""
        self._run(self._reject(set(pairs)))

    def heal(self):
        self._run(self._reopen())
        super().heal()

    async def _reopen(self):
        for name in self._listen.keys() - self._listening.keys():
            self._listening[name] = await self._listen[name]()
            self._servers.append(self._listening[name])

    async def _reject(self, pairs):
        for name in {other for _, other in pairs}:
            self._listening.pop(name).close()
        for holder, other, writer in self._ends:
            if (holder, other) in pairs:
                writer.transport.abort()

    async def _carry(self, sender, receiver, reader, writer):
        self._ends.append((receiver, sender, writer))
        await super()._carry(sender, receiver, reader, writer)
