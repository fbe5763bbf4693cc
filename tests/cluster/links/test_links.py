"""The handshake, and what the control link and the data links carry."""

import asyncio
import contextlib
import os
import random
from dataclasses import replace

import msgspec
import pytest
import trustme

from leveret.broker.errors import RefusalError, ReplyCode, not_found
from leveret.cluster.errors import ClusterError, LinkError, PeerDownError
from leveret.cluster.links.control_frames import MESSAGE_BYTES_MAX
from leveret.cluster.links.handshake import (
    CONTROL,
    FORWARDING,
    MAGIC,
    PROBE,
    VERSION,
    Greeting,
    Proof,
)
from leveret.cluster.links.listener import HANDSHAKES_MAX
from leveret.cluster.metadata.operations import Put
from leveret.cluster.options import TlsFiles
from tests.cluster.in_process import Recorder, on_loop, until

pytestmark = pytest.mark.leveret_only


def framed(message):
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(2) + body


async def read_message(reader):
    return msgspec.msgpack.decode(
        await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
    )


async def connect(parts, member):
    reader, writer = await asyncio.open_connection("127.0.0.1", member.listener.port)
    parts.resources.callback(writer.close)
    return reader, writer


async def rest_of(reader):
    with contextlib.suppress(ConnectionError):
        return await reader.read()
    return b""


def greeting(member, **changes):
    honest = Greeting(
        VERSION, member.uuid, PROBE, "x", member.local_name, "boot", 1, os.urandom(32), True, False
    )
    return msgspec.structs.replace(honest, **changes)


@on_loop
async def test_calls_sends_and_streams(parts, caplog):
    a, b = parts.member("a"), parts.member("b")
    received, made = [], []

    async def later(peer, text):
        await asyncio.sleep(0)
        if text == "missing":
            raise not_found("no queue '\udcff'")
        return {"fault": lambda: 1 / 0}.get(text, lambda: f"{text} from {peer.name}")()

    async def count(_, end):
        try:
            for number in range(end):
                made.append(number)
                yield number
        finally:
            made.append("closed")

    b.handle("note", int, lambda _, number: received.append(number))
    b.handle("echo", bytes, lambda _, data: data)
    b.handle("later", str, later)
    b.handle("count", int, count)
    await parts.linked(a, b)

    for number in range(5000):
        a.broadcast("note", number)
    await a.flush()
    assert received == list(range(5000))

    large = os.urandom(MESSAGE_BYTES_MAX - 5)
    assert await a.call("b", "echo", large, bytes) == large
    assert await a.call("b", "later", "hello", str) == "hello from a"
    for topic, message, code, detail in [
        ("echo", large + b"x", ReplyCode.RESOURCE_ERROR, "between nodes"),
        ("later", "missing", ReplyCode.NOT_FOUND, "no queue '\udcff'"),
        ("later", "fault", ReplyCode.INTERNAL_ERROR, "another node"),
        ("unknown", None, ReplyCode.NOT_IMPLEMENTED, "'unknown'"),
    ]:
        with pytest.raises(RefusalError) as caught:
            await a.call("b", topic, message, str)
        assert (caught.value.code, detail in caught.value.detail) == (code, True)
    assert "ZeroDivisionError" in caplog.text

    assert [part async for part in a.call_stream("b", "count", 3, int)] == [0, 1, 2]
    made.clear()
    async with contextlib.aclosing(a.call_stream("b", "count", 1000, int)) as numbers:
        assert await anext(numbers) == 0
    await until(lambda: "closed" in made)
    assert made == [0, "closed"]


@on_loop
async def test_a_call_fails_when_its_peer_goes(parts):
    a, b = parts.member("a"), parts.member("b")
    began = asyncio.Event()
    b.handle("hang", type(None), lambda *_: began.set() or asyncio.Event().wait())
    await parts.linked(a, b)
    call = asyncio.ensure_future(a.call("b", "hang", None, int))
    await began.wait()
    await b.leave()
    for attempt in (call, a.call("b", "hang", None, int), a.call("nobody", "hang", None, int)):
        with pytest.raises(PeerDownError):
            await attempt


@on_loop
async def test_a_message_in_step_waits_for_its_senders_revision(parts, network):
    a, b = parts.member("a"), parts.member("b", network=network)
    seen = []
    b.handle(
        "step", int, lambda _, n: seen.append((n, "k" in b.mirror.entries)), after_metadata=True
    )
    b.handle("ping", type(None), lambda *_: None)
    await parts.linked(a, b)
    network.block([("etcd", "b")])
    await a.wait_applied((await a.metadata.txn([], [Put("k", b"")])).revision)
    a.send("b", "step", 1)
    a.send("b", "step", 2)
    flushed = asyncio.ensure_future(a.flush())
    await a.call("b", "ping", None, type(None))
    assert (seen, flushed.done()) == ([], False)
    network.heal()
    await flushed
    assert seen == [(1, True), (2, True)]


@on_loop
async def test_the_forwarding_link_opens_after_the_initial_state_and_reopens(parts):
    a, b = parts.member("a"), parts.member("b")
    at_a, at_b = Recorder(a, first_bytes=b"hello"), Recorder(b)
    a.on_up.append(lambda peer: a.send(peer.name, "state", None))
    b.handle("state", type(None), lambda *_: at_b.events.append("state"), after_metadata=True)
    await parts.linked(a, b)
    await until(lambda: at_b.received == b"hello")
    data = os.urandom(8 << 20)
    assert at_b.link.write([data]) > 0
    await until(lambda: at_b.was_drained and len(at_a.received) == len(data))
    assert at_a.received == data

    at_b.link.abort()
    await until(lambda: at_b.received == b"hello" * 2)
    assert at_b.events == ["up a", "state", "connect a", "lost", "connect a"]


@on_loop
async def test_replication_has_a_link_of_its_own(parts):
    a, b = parts.member("a"), parts.member("b")
    forwarding = [Recorder(a, b"forwarding"), Recorder(b)]
    replication = [Recorder(a, b"replication", "replication"), Recorder(b, purpose="replication")]
    await parts.linked(a, b)
    await until(
        lambda: (forwarding[1].received, replication[1].received) == (b"forwarding", b"replication")
    )
    replication[0].link.abort()
    await until(lambda: replication[1].received == b"replication" * 2)
    assert "lost" not in forwarding[1].events
    await a.leave()
    await until(lambda: not b.peers["a"].data_links)


@pytest.mark.parametrize("garbage", [b"\xff\xff\xff\xff", b"\0\0\0\2\xc1\xc1"])
@on_loop
async def test_a_bad_frame_ends_only_the_link(parts, garbage):
    a, b = parts.member("a"), parts.member("b")
    _, at_b = Recorder(a), Recorder(b)
    await parts.linked(a, b)
    a.peers["b"].control.connection.write([garbage])
    await until(lambda: at_b.events.count("up a") == 2)
    assert "gone a" not in at_b.events
    assert not parts.hosts[b].failure.done()


@on_loop
async def test_a_greeting_is_checked_before_anything_is_proved(parts):
    (a,) = await parts.linked(parts.member("a"))
    for changes, cause in [
        ({"version": VERSION + 1}, "versions"),
        ({"cluster": "another"}, "different clusters"),
        ({"receiver": "b"}, "reached another node"),
    ]:
        reader, writer = await connect(parts, a)
        writer.write(MAGIC + framed(greeting(a, **changes)))
        assert cause in (await read_message(reader))["reason"]
        assert await rest_of(reader) == b""


@on_loop
async def test_a_proof_is_good_for_one_connection_and_one_role(parts):
    a, b = await parts.linked(parts.member("a"), parts.member("b"))

    async def relayed(change):
        """Relay a probe from a to b, and return its messages. `change` may replace each."""
        messages = []

        async def relay(reader, writer):
            far_reader, far_writer = await connect(parts, b)
            far_writer.write(await reader.readexactly(len(MAGIC)))
            with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
                for step, (source, sink) in enumerate(
                    [(reader, far_writer), (far_reader, writer)] * 2
                ):
                    messages.append(await read_message(source))
                    sink.write(framed(change(step, messages)))

        async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
            connection, _ = await a.dialer.dial(*server.sockets[0].getsockname(), "b", PROBE)
        connection.drop()
        return messages

    def altering(at, alter):
        return lambda step, messages: alter(messages) if step == at else messages[-1]

    earlier = await relayed(altering(None, None))
    for change in [
        altering(0, lambda messages: messages[0] | {"sender": "c"}),
        altering(0, lambda messages: messages[0] | {"purpose": CONTROL}),
        altering(0, lambda messages: messages[0] | {"boot_id": "other"}),
        altering(1, lambda messages: messages[1] | {"boot_id": "other"}),
        altering(3, lambda messages: messages[2]),  # Its own proof, reflected.
        altering(3, lambda _: earlier[3]),
    ]:
        with pytest.raises(LinkError):
            await relayed(change)

    for proof in (earlier[2], earlier[3], Proof(b"")):
        reader, writer = await connect(parts, b)
        writer.write(MAGIC + framed(earlier[0]) + framed(proof))
        assert (await read_message(reader))["type"] == "Greeting"
        assert "different secrets" in (await read_message(reader))["reason"]


@on_loop
async def test_unauthenticated_connections_are_limited_and_keep_no_node_out(parts):
    (b,) = await parts.linked(parts.member("b", lease=1000))
    idle = [(await connect(parts, b))[0] for _ in range(HANDSHAKES_MAX + 10)]
    for reader in idle[:10]:
        assert await rest_of(reader) == b""
    await parts.linked(parts.member("a"))
    assert not idle[-1].at_eof()

    seeded = random.Random(1)
    honest = MAGIC + framed(greeting(b)) + framed(Proof(bytes(32)))
    for _ in range(150):
        data = bytearray(honest)
        for _ in range(seeded.randint(1, 4)):
            data[seeded.randrange(len(data))] = seeded.randrange(256)
        reader, writer = await connect(parts, b)
        writer.write(data + bytes(seeded.choice([5000, 100_000])))
        assert b"Proof" not in await rest_of(reader)
    assert not parts.hosts[b].failure.done()
    assert b.peers["a"].is_up


@on_loop
async def test_a_connection_that_sends_no_greeting_is_dropped(parts):
    (a,) = await parts.linked(parts.member("a", lease=2))
    reader, writer = await connect(parts, a)
    writer.write(MAGIC)
    assert await rest_of(reader) == b""


@on_loop
async def test_links_over_tls(parts, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def files(name, issuer=authority):
        path = tmp_path / f"{name}.pem"
        issuer.issue_cert(f"{name}.test").private_key_and_cert_chain_pem.write_to_path(path)
        return TlsFiles(str(tmp_path / "ca.pem"), str(path))

    a, b = parts.member("a", tls=files("a")), parts.member("b", tls=files("b"))
    at_a, _ = Recorder(a), Recorder(b, first_bytes=bytes(1 << 20))
    await parts.linked(a, b)
    await until(lambda: len(at_a.received) == 1 << 20)
    assert a.peers["b"].data_links[FORWARDING].peer_fingerprint

    with pytest.raises(ClusterError, match="has a certificate for its links"):
        await parts.join(parts.member("plain"))
    with pytest.raises(ClusterError, match=r"cannot load .*absent"):
        parts.member("c", tls=replace(files("c"), key=str(tmp_path / "absent")))

    files("a", issuer=trustme.CA())
    for source, target in ((a, b), (b, a)):
        with pytest.raises(LinkError):
            await source.dialer.dial("127.0.0.1", target.listener.port, target.local_name, PROBE)
    files("a")
    connection, _ = await a.dialer.dial("127.0.0.1", b.listener.port, "b", PROBE)
    connection.drop()
