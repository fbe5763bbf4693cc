"""Runs clients, mirrors and `Members` in the test's own process, on a real etcd and no broker."""

import asyncio
import contextlib
import functools
import uuid
from dataclasses import replace

import uvloop

from leveret.cluster.environment import Environment
from leveret.cluster.membership.members import Members
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.etcd.store import EtcdStore
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.options import ClusterOptions, EtcdOptions, Timing
from leveret.cluster.tasks import Tasks
from leveret.server.loop_host import LoopHost
from tests.cluster.etcd import free_port
from tests.cluster.harness import SECRET, dialer
from tests.support.waiting import DEADLINE_S


def on_loop(test):
    """Run a coroutine as a test, and close its `parts` on the same event loop."""

    @functools.wraps(test)
    def run(**fixtures):
        async def main():
            async with fixtures["parts"].resources, asyncio.timeout(2 * DEADLINE_S):
                await test(**fixtures)

        uvloop.run(main())

    return run


async def until(condition):
    """Wait until `condition` returns something true, and return that."""
    async with asyncio.timeout(DEADLINE_S):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


class Parts:
    """Creates the parts of a cluster, under a prefix in etcd that no other test uses."""

    def __init__(self, etcd):
        self.prefix = f"/leveret/{uuid.uuid4().hex}/"
        self.etcd = etcd
        self.resources = contextlib.AsyncExitStack()
        self.hosts = {}  # By member. A host's `failure` is what would have stopped its broker.

    def client(self, *urls, lease=10, on_replaced=lambda error: None, **options):
        etcd_options = EtcdOptions(urls or (self.etcd.url,), self.prefix, **options)
        client = MetadataClient(EtcdStore(etcd_options, Timing(lease)), on_replaced)
        self.resources.push_async_callback(client.close)
        return client

    async def mirror(self, client, lease=10):
        """Return a started mirror. Its `seen` lists each revision's new values by key."""
        tasks = Tasks(self._host())
        self.resources.push_async_callback(tasks.cancel)
        mirror = MetadataMirror(client, Timing(lease), tasks)
        await mirror.start()
        mirror.seen = []
        mirror.subscribe(
            lambda _, changes: mirror.seen.append({c.key: c.new and c.new.value for c in changes})
        )
        return mirror

    def member(self, name, lease=10, network=None, **changes):
        """Return a `Members` that has not joined yet. With a `network`, it is behind proxies."""
        etcd_port = self.etcd.port
        if network is not None:
            etcd_port = network.proxy("etcd", etcd_port, lambda _: name)
            port = free_port()
            changes |= {"port": port, "advertised_port": network.proxy(name, port, dialer)}
        etcd = EtcdOptions((f"http://127.0.0.1:{etcd_port}",), self.prefix)
        options = ClusterOptions(etcd, name, SECRET, "127.0.0.1", 0, "127.0.0.1")
        host = self._host()
        options = replace(options, timing=Timing(lease), **changes)
        member = Members(options, host, Environment(EtcdStore(options.etcd, options.timing)))
        self.hosts[member] = host
        self.resources.push_async_callback(member.leave)
        return member

    async def join(self, *members):
        async def join_one(member):
            await member.open(int.from_bytes(member.local_name.encode()))
            if member.is_founder:
                await member.mark_ready()
            await member.enter()

        await asyncio.gather(*map(join_one, members))

    async def linked(self, *members):
        """Join the members, wait until all are linked and serving, and return them."""
        await self.join(*members)
        peers = [peer for member in members for peer in member.peers.values()]
        await until(lambda: all(peer.is_serving for peer in peers))
        return members

    def _host(self):
        host = LoopHost()
        self.resources.callback(host.close)
        return host


class Recorder:
    """Records a member's events, and is the receiver on its data links of one purpose."""

    def __init__(self, member, first_bytes=b"", purpose="forwarding"):
        self.events, self.received, self.was_drained, self.link = [], bytearray(), False, None
        self._first_bytes = first_bytes
        for kind in ("up", "down", "gone"):
            getattr(member, f"on_{kind}").append(functools.partial(self._record, kind))
        member.node_lease.on_replaced.append(lambda: self.events.append("lease"))
        member.on_pause.append(lambda _: self.events.append("pause"))
        getattr(member, f"serve_{purpose}")(self._connect)

    def feed(self, data):
        self.received += data

    def drained(self):
        self.was_drained = True

    def lost(self):
        self.events.append("lost")

    def _record(self, kind, peer):
        self.events.append(f"{kind} {peer.name}")

    def _connect(self, name, link):
        self.events.append(f"connect {name}")
        self.link = link
        link.write([self._first_bytes])
        return self
