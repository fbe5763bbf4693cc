"""Joining, barriers and the routing lease, among members in one process."""

import asyncio
import time

import pytest

from leveret.cluster.errors import ClusterError
from leveret.cluster.links.handshake import FORWARDING
from leveret.cluster.membership.publish_hold import HoldScope
from leveret.cluster.metadata.operations import Delete, Put
from tests.cluster.harness import SECRET
from tests.cluster.in_process import Recorder, on_loop, until

pytestmark = pytest.mark.leveret_only

LEASE = 2


async def change(member, key="k"):
    return (await member.metadata.txn([], [Put(key, b"")])).revision


def both_ways(name, *others):
    return [pair for other in others for pair in ((name, other), (other, name))]


async def three(parts, network, lease=LEASE):
    members = [parts.member(name, lease, network) for name in "abc"]
    recorders = [Recorder(member) for member in members]
    await parts.linked(*members)
    await until(lambda: all(peer.data_links for node in members for peer in node.peers.values()))
    for recorder in recorders:
        recorder.events.clear()
    return members, recorders


@on_loop
async def test_a_node_that_is_refused_writes_nothing(parts):
    (a,) = await parts.linked(parts.member("a"))
    disk = int.from_bytes(b"a")
    await a.leave()
    before = parts.etcd.revision()
    for member, arguments, cause in [
        (parts.member("b", secret="wrong"), [2], "wrong secret"),
        (parts.member("b"), [disk], "belongs to the node 'a'"),
        (parts.member("b"), [2, "elsewhere"], f"cluster elsewhere, but etcd holds .* {a.uuid}"),
        (parts.member("a"), [disk, a.uuid, before + 1], "gone back"),
    ]:
        with pytest.raises(ClusterError, match=cause):
            await member.open(*arguments)
    assert parts.etcd.revision() == before
    assert SECRET.encode() not in b"".join(parts.etcd.values(parts.prefix).values())
    await parts.member("a", accepts_restored_etcd=True).open(disk, a.uuid, before + 1)


@on_loop
async def test_a_clustered_directory_founds_nothing_in_an_empty_etcd(parts):
    with pytest.raises(ClusterError, match="but etcd holds none"):
        await parts.member("a").open(1, "earlier")
    assert parts.etcd.values(parts.prefix) == {}


@on_loop
async def test_of_two_that_take_one_name_at_once_one_is_refused(parts):
    await parts.linked(parts.member("a"))
    twins = parts.member("b"), parts.member("b")
    for disk, twin in enumerate(twins):
        await twin.open(disk)
    results = await asyncio.gather(*[twin.enter() for twin in twins], return_exceptions=True)
    (refusal,) = filter(None, results)
    assert "in use" in str(refusal)


@on_loop
async def test_others_wait_for_a_founder_that_crashed_while_importing(parts):
    founder, other = parts.member("a"), parts.member("b")
    await founder.open(int.from_bytes(b"a"))
    await founder.leave()
    waiting = asyncio.ensure_future(parts.join(other))
    await until(lambda: other.mirror.revision)
    again = parts.member("a")
    await again.open(int.from_bytes(b"a"))
    assert (again.is_founder, again.uuid, waiting.done()) == (True, founder.uuid, False)
    await again.mark_ready()
    await waiting


@on_loop
async def test_the_secret_changes_once_its_key_is_deleted(parts):
    (a,) = await parts.linked(parts.member("a"))
    await a.leave()
    await parts.client().txn([], [Delete("secret")])
    await parts.linked(parts.member("a", secret="new"))
    with pytest.raises(ClusterError, match="wrong secret"):
        await parts.join(parts.member("b"))


@on_loop
async def test_a_copy_is_refused_while_the_node_answers_and_else_replaces_it(parts, network):
    (a,) = await parts.linked(parts.member("a", LEASE, network))
    with pytest.raises(ClusterError, match="with a copy of this data directory"):
        await parts.join(parts.member("a"))
    network.block([("etcd", "a")])
    a.listener.close()
    await parts.join(parts.member("a"))
    network.heal()
    assert "another process has joined" in str(await parts.hosts[a].failure)


@on_loop
async def test_another_disk_gets_a_name_only_when_its_holder_has_ended(parts, network, caplog):
    old, b = await parts.linked(parts.member("a", 1, network), parts.member("b"))
    with pytest.raises(ClusterError, match=r"'a' is in use at .* with another data directory"):
        await parts.member("a").open(2)

    network.block(both_ways("a", "etcd", "b"))
    old.listener.close()
    new = parts.member("a")
    await new.open(2)
    assert "live/a" not in new.mirror.entries
    await new.enter()
    assert (b.peers["a"].record.disk_id, b.peers["a"].boot_id) == ("2", new.boot_id)
    assert "ANOTHER DATA DIRECTORY" in caplog.text

    await new.leave()
    network.heal()
    assert "another process has joined" in str(await parts.hosts[old].failure)
    assert "live/a" not in parts.etcd.values(parts.prefix)


@on_loop
async def test_a_forgotten_node_stops_and_is_dropped(parts):
    a, b = await parts.linked(parts.member("a"), parts.member("b"))
    at_a = Recorder(a)
    await a.metadata.txn([], [Delete("node/b"), Delete("live/b")])
    assert "removed from the cluster" in str(await parts.hosts[b].failure)
    await until(lambda: not a.peers)
    assert at_a.events == ["down b", "gone b"]


@on_loop
async def test_a_lease_that_ends_is_replaced_and_nothing_is_disturbed(parts):
    (a, b, _), (at_a, at_b, _) = await three(parts, None, lease=10)
    old = a.node_lease.id
    await b.metadata.revoke_lease(old)
    await until(lambda: at_a.events)
    await b.barrier(await change(b))
    assert b.mirror.entries["live/a"].lease == a.node_lease.id != old
    assert (at_a.events, at_b.events) == (["lease"], [])


@on_loop
async def test_a_barrier_waits_for_a_node_that_is_behind(parts, network):
    (a, b, c), _ = await three(parts, network, lease=10)
    network.block([("etcd", "c")])
    revision = await change(a)
    barrier = asyncio.ensure_future(a.barrier(revision))
    await until(lambda: a.peers["b"].revision >= revision)
    await asyncio.sleep(0.1)
    assert not barrier.done()
    network.heal()
    await barrier
    assert "k" in b.mirror.entries.keys() & c.mirror.entries.keys()


@on_loop
async def test_a_third_node_reports_the_revision_of_an_unreachable_peer(parts, network):
    (a, _, c), _ = await three(parts, network, lease=10)
    network.block(both_ways("a", "c"))
    revision = await change(a)
    await a.barrier(revision)
    assert a.peers["c"].revision >= revision
    assert "k" in c.mirror.entries


@pytest.mark.parametrize(
    "blocked",
    [
        both_ways("c", "etcd"),
        both_ways("c", "a", "b", "etcd"),
        [("etcd", "c"), ("c", "a"), ("c", "b")],  # It keeps its lease for a while, and hears all.
        [("etcd", "c"), ("a", "c"), ("b", "c")],
    ],
    ids=["from etcd", "from all", "unheard", "deaf"],
)
@on_loop
async def test_a_change_is_confirmed_only_when_a_node_that_is_cut_off_routes_nothing(
    parts, network, blocked
):
    (a, b, c), (at_a, _, at_c) = await three(parts, network)
    network.block(blocked)
    await a.barrier(await change(a))
    c.routing_lease.reevaluate()  # As before any input from a client.
    assert "k" not in c.mirror.entries
    assert c.routing_lease.publish_hold.scope is HoldScope.ALL
    await until(lambda: c.pause_reason)
    assert at_c.events.count("lost") == 2

    await until(lambda: not a.peers["c"].may_be_routing())
    await a.flush()
    network.heal()
    await until(lambda: not c.pause_reason)
    assert "k" in c.mirror.entries
    await until(lambda: all(peer.data_links and peer.is_live for peer in c.peers.values()))
    assert (a.pause_reason, b.pause_reason, "pause" in at_a.events) == (None, None, False)


@on_loop
async def test_without_etcd_nodes_route_while_they_all_hear_each_other(parts, network):
    (a, b, c), recorders = await three(parts, network)
    network.block(both_ways("etcd", "a", "b", "c"))
    parts.etcd.ask("kv/put", key=b"another program's", value=b"")
    await until(lambda: not parts.etcd.values(parts.prefix + "live/"))
    await asyncio.sleep(LEASE / 2)
    assert [recorder.events for recorder in recorders] == [[], [], []]

    network.block(both_ways("c", "a", "b"))
    await until(lambda: a.pause_reason and b.pause_reason and c.pause_reason)
    network.unblock(both_ways("c", "a", "b"))
    await until(lambda: not (a.pause_reason or b.pause_reason or c.pause_reason))
    network.heal()
    await until(lambda: len(parts.etcd.values(parts.prefix + "live/")) == 3)
    assert [recorder.events.count("pause") for recorder in recorders] == [1, 1, 1]


@on_loop
async def test_a_stall_of_the_local_loop_does_not_count_as_a_peers_silence(parts):
    _, recorders = await three(parts, None, lease=3)
    time.sleep(1.5)
    await asyncio.sleep(0.4)
    assert [recorder.events for recorder in recorders] == [[], [], []]


@on_loop
async def test_a_forwarding_link_that_is_stuck_is_replaced(parts):
    (a, b, _), (at_a, at_b, _) = await three(parts, None)
    # It is as if a firewall had forgotten the connection.
    b.peers["a"].data_links[FORWARDING]._transport.pause_reading()
    a.peers["b"].data_links[FORWARDING].write([b"lost on the way"])
    await until(lambda: "connect a" in at_b.events and "connect b" in at_a.events)
    assert at_b.events == ["lost", "connect a"]
