"""The mirror follows a real etcd through large revisions, broken watches and compactions."""

import asyncio

import pytest

from leveret.cluster.metadata.operations import Delete, Put
from tests.cluster.in_process import on_loop, until
from tests.cluster.metadata.test_etcd import BOTH_DIRECTIONS, proxied_url, write

pytestmark = pytest.mark.leveret_only


@on_loop
async def test_the_mirror_loads_pages_and_gives_whole_revisions_of_any_size(parts):
    client = parts.client()
    await asyncio.gather(
        *[write(client, *[Put(f"{a}/{b}", b"") for b in range(128)]) for a in range(17)]
    )
    mirror = await parts.mirror(client)
    assert len(mirror.entries) == 17 * 128
    large, odd = bytes(range(256)) * 5000, "ü/\udcff \n"
    await write(client, Put("large", large), Put(odd, b"x"), Delete("0/0"))
    await mirror.wait_applied(await write(client, Delete("1/", prefix=True)))
    assert mirror.seen == [
        {"large": large, odd: b"x", "0/0": None},
        {f"1/{b}": None for b in range(128)},
    ]


@on_loop
async def test_a_revision_is_applied_only_when_its_subscribers_have_finished(parts):
    client, release = parts.client(), asyncio.Event()
    mirror = await parts.mirror(client)
    mirror.subscribe(lambda *_: release.wait())
    first, second = await write(client, Put("a", b"")), await write(client, Put("b", b""))
    applied = asyncio.ensure_future(mirror.wait_applied(second))
    await until(lambda: mirror.seen)
    await asyncio.sleep(0.15)
    assert mirror.revision < first
    assert mirror.seen == [{"a": b""}]
    release.set()
    await applied
    assert mirror.seen == [{"a": b""}, {"b": b""}]


@on_loop
async def test_a_revision_from_outside_the_prefix_is_reached_too(parts):
    client = parts.client()
    changed = await write(client, Put("k", b""))
    mirror = await parts.mirror(client)
    parts.etcd.ask("kv/put", key=parts.prefix[:-1].encode() + b"0", value=b"")
    await mirror.wait_applied(parts.etcd.revision())
    assert (mirror.seen, mirror.changed_at, mirror.lag_seconds()) == ([], changed, 0)


@pytest.mark.parametrize("later_writes", [0, 3])
@on_loop
async def test_compaction_during_a_broken_watch_loses_no_deletion(parts, network, later_writes):
    direct = parts.client()
    mirror = await parts.mirror(parts.client(proxied_url(network, parts.etcd)), lease=1)
    await mirror.wait_applied(await write(direct, Put("deleted", b""), Put("kept", b"")))
    network.block(BOTH_DIRECTIONS)
    network.reset()
    await write(direct, Delete("deleted"))
    for number in range(later_writes):
        await write(direct, Put("new", b"%d" % number))
    parts.etcd.compact()
    network.heal()
    await until(lambda: len(mirror.seen) > 1)
    assert mirror.seen[1:] == [{"deleted": None} | ({"new": b"2"} if later_writes else {})]


@on_loop
async def test_a_resumed_watch_repeats_nothing(parts, network):
    direct = parts.client()
    mirror = await parts.mirror(parts.client(proxied_url(network, parts.etcd)), lease=1)
    await mirror.wait_applied(await write(direct, Put("a", b"")))
    network.reset()
    await mirror.wait_applied(await write(direct, Put("b", b"")))
    assert mirror.seen == [{"a": b""}, {"b": b""}]


@on_loop
async def test_a_watch_on_a_silent_member_moves_to_another(parts, network):
    direct = parts.client()
    client = parts.client(proxied_url(network, parts.etcd), parts.etcd.url, lease=1)
    mirror = await parts.mirror(client, lease=1)
    await mirror.wait_applied(await write(direct, Put("a", b"")))
    network.block(BOTH_DIRECTIONS)
    await mirror.wait_applied(await write(direct, Delete("a")))
    assert mirror.seen == [{"a": b""}, {"a": None}]
