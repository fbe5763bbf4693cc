"""Other programs that write to the same etcd cost nothing that grows with the cluster's keys."""

import asyncio

import pytest

from leveret.cluster.metadata.operations import Put
from tests.cluster.in_process import on_loop, until

pytestmark = pytest.mark.leveret_only

SCAN = b'"count_only":true'


def write_elsewhere(parts):
    return int(parts.etcd.ask("kv/put", key=b"another program's", value=b"")["header"]["revision"])


async def renew_amid_other_writes(parts, members, times):
    for _ in range(times):
        write_elsewhere(parts)
        for member in members:
            renewed = asyncio.Event()
            member.node_lease.on_renewed.append(renewed.set)
            await renewed.wait()


async def add_keys(parts, members):
    client = parts.client()
    for batch in range(5):
        outcome = await client.txn([], [Put(f"{batch}/{number}", b"") for number in range(128)])
    for member in members:
        await member.wait_applied(outcome.revision)


@pytest.mark.parametrize("names", ["a", "abc"])
@on_loop
async def test_nodes_scan_nothing_because_of_other_writes(parts, network, names):
    members = await parts.linked(*[parts.member(name, 2, network) for name in names])
    await add_keys(parts, members)
    network.recording = bytearray()
    await renew_amid_other_writes(parts, members, 3)
    assert b"lease/keepalive" in network.recording
    assert SCAN not in network.recording


@on_loop
async def test_nodes_that_depend_on_etcd_alone_scan_nothing_either(parts, network):
    a, b = await parts.linked(parts.member("a", 2, network), parts.member("b", 2, network))
    await add_keys(parts, [a, b])
    network.recording = bytearray()
    network.block([("a", "b"), ("b", "a")])
    await until(lambda: not a.peers["b"].is_up)
    revision = write_elsewhere(parts)
    await until(lambda: min(a.mirror.revision, b.mirror.revision) >= revision)
    assert SCAN not in network.recording
    assert (a.pause_reason, b.pause_reason) == (None, None)


@on_loop
async def test_a_stuck_watch_is_noticed_when_a_node_joins_unheard(parts, network):
    (a,) = await parts.linked(parts.member("a", 2, network))
    a.mirror._watch.cancel()
    watch, a.mirror._watch_until_error = a.mirror._watch_until_error, asyncio.Event().wait
    await asyncio.sleep(0.01)
    a.mirror._watch_until_error = watch
    network.block([("b", "a")])
    await parts.join(parts.member("b", 2, network))
    await until(lambda: "b" in a.peers)
