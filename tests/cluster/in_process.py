"""The cluster's parts within the test's own process, without brokers, on a real etcd."""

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
    """Runs a coroutine as a test. Its `parts` are closed on the same loop."""

    @functools.wraps(test)
    def run(**fixtures):
        async def main():
            async with fixtures["parts"].resources, asyncio.timeout(2 * DEADLINE_S):
                await test(**fixtures)

        uvloop.run(main())

    return run


async def until(condition):
    async with asyncio.timeout(DEADLINE_S):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


class Parts:
    """Makes them under a prefix of their own."""

    def __init__(self, etcd):
        self.prefix = f"/leveret/{uuid.uuid4().hex}/"
        self.etcd = etcd
        self.resources = contextlib.AsyncExitStack()
        self.hosts = {}  # Of each member. A host's `failure` is what would have stopped its broker.

    def client(self, *urls, lease=10, on_replaced=lambda error: None, **options):
        etcd_options = EtcdOptions(urls or (self.etcd.url,), self.prefix, **options)
        client = MetadataClient(EtcdStore(etcd_options, Timing(lease)), on_replaced)
        self.resources.push_async_callback(client.close)
        return client

    async def mirror(self, client, lease=10):
        """With `seen`: what its subscriber was given, as values by key for each call."""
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
        """It has not joined yet. With a `network`, it is behind proxies."""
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
        await self.join(*members)
        peers = [peer for member in members for peer in member.peers.values()]
        await until(lambda: all(peer.is_serving for peer in peers))
        return members

    def _host(self):
        host = LoopHost()
        self.resources.callback(host.close)
        return host


class Recorder:
    """Notes what a member tells of, and stands in for the lines on its traffic links."""

    def __init__(self, member, first_words=b"", purpose="forwarding"):
        self.events, self.received, self.was_drained, self.link = [], bytearray(), False, None
        self._first_words = first_words
        for kind in ("up", "down", "gone"):
            getattr(member, f"on_{kind}").append(functools.partial(self._note, kind))
        member.on_lease_replaced.append(lambda: self.events.append("lease"))
        member.on_pause.append(lambda _: self.events.append("pause"))
        getattr(member, f"serve_{purpose}")(self._connect)

    def feed(self, data):
        self.received += data

    def drained(self):
        self.was_drained = True

    def lost(self):
        self.events.append("lost")

    def _note(self, kind, peer):
        self.events.append(f"{kind} {peer.name}")

    def _connect(self, name, link):
        self.events.append(f"connect {name}")
        self.link = link
        link.write([self._first_words])
        return self
