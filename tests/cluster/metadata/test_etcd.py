"""What is particular to etcd: timeouts, failing over between members, TLS and logins."""

import asyncio
import ssl
from contextlib import ExitStack, suppress
from functools import partial

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from leveret.cluster.errors import (
    ClusterError,
    MetadataError,
    MetadataSetupError,
    MetadataUnavailableError,
)
from leveret.cluster.metadata.operations import (
    Put,
)
from leveret.cluster.options import TlsFiles
from tests.cluster.etcd import EtcdProcess, etcd_members, free_port
from tests.cluster.harness import SECRET, NodeProcess
from tests.cluster.in_process import on_loop, until

pytestmark = pytest.mark.leveret_only

BOTH_DIRECTIONS = [("client", "etcd"), ("etcd", "client")]


def proxied_url(network, etcd):
    return f"http://127.0.0.1:{network.proxy('etcd', etcd.port, lambda _: 'client')}"


async def write(client, *operations):
    return (await client.txn([], operations)).revision


@on_loop
async def test_a_write_that_timed_out_is_unknown_and_is_not_repeated(parts, network):
    client = parts.client(proxied_url(network, parts.etcd), parts.etcd.url, lease=1)
    network.block(BOTH_DIRECTIONS)
    with pytest.raises(MetadataUnavailableError) as caught:
        await write(client, Put("late", b"1"))
    assert caught.value.may_have_applied
    assert (await client.get("late")).entries == [None]

    network.heal(hides_closes=True)
    await until(lambda: parts.etcd.values(parts.prefix) == {"late": b"1"})


@on_loop
async def test_a_member_that_refuses_connections_is_skipped(parts):
    nobody = f"http://127.0.0.1:{free_port()}"
    assert await write(parts.client(nobody, parts.etcd.url), Put("k", b""))
    with pytest.raises(MetadataUnavailableError, match="connection refused") as caught:
        await write(parts.client(nobody), Put("k", b""))
    assert not caught.value.may_have_applied


@on_loop
async def test_one_member_may_die_and_a_watch_without_quorum_ends(parts, tmp_path):
    with etcd_members(tmp_path, 3) as members:
        client = parts.client(*[member.url for member in members], lease=1)
        mirror = await parts.mirror(client, lease=1)
        members[0].stop()
        while "k" not in mirror.entries:
            try:
                await mirror.wait_applied(await write(client, Put("k", b"")))
            except MetadataUnavailableError:
                await asyncio.sleep(0.05)

        watch = parts.client(members[2].url).watch(mirror.revision - 1)
        await anext(watch)
        members[1].stop()
        with pytest.raises(MetadataUnavailableError, match="no leader"):
            _ = [revision async for revision, _ in watch]


@on_loop
async def test_an_etcd_that_went_back_or_was_replaced_is_final(parts, tmp_path):
    errors = []
    with EtcdProcess(tmp_path) as etcd:
        same = parts.client(etcd.url, on_replaced=errors.append)
        other = parts.client(etcd.url, parts.etcd.url, on_replaced=errors.append)
        await other.get("k")
        await write(same, Put("k", b""))
        etcd.stop()
        with pytest.raises(ClusterError, match="another etcd cluster"):
            await other.get("k")
        etcd.wipe()
        etcd.start()
        with pytest.raises(ClusterError, match="gone back from revision 2 to 1"):
            await same.get("k")
        with pytest.raises(ClusterError):
            await write(same, Put("k", b""))
        assert etcd.revision() == 1
    assert len(errors) == 2


@on_loop
async def test_tls_and_a_password(parts, tmp_path):
    authority, paths = trustme.CA(), {}
    for name, pem in {
        "ca": authority.cert_pem,
        "other_ca": trustme.CA().cert_pem,
        "server": authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem,
        "client": authority.issue_cert("node.test").private_key_and_cert_chain_pem,
        "named": authority.issue_cert("a.test", common_name="a").private_key_and_cert_chain_pem,
    }.items():
        paths[name] = str(tmp_path / f"{name}.pem")
        pem.write_to_path(paths[name])
    context = ssl.create_default_context(cafile=paths["ca"])
    context.load_cert_chain(paths["client"])
    arguments = [f"--{kind}-file={paths['server']}" for kind in ("cert", "key")]
    arguments += [f"--trusted-ca-file={paths['ca']}", "--client-cert-auth", "--bcrypt-cost=4"]

    with EtcdProcess(tmp_path, arguments=arguments, tls=context) as etcd:

        def client(ca="ca", certificate="client", password="right"):
            files = TlsFiles(paths[ca], paths.get(certificate, ""))
            return parts.client(etcd.url, tls=files, user="node", password=password)

        early = client()
        await write(early, Put("before logins", b""))
        span = {"key": parts.prefix.encode(), "range_end": parts.prefix[:-1].encode() + b"0"}
        for name in ("root", "node"):
            etcd.ask("auth/user/add", name=name, password="right")
            etcd.ask("auth/role/add", name=name)
            etcd.ask("auth/user/grant", user=name, role=name)
        etcd.ask("auth/role/grant", name="node", perm={"permType": "READWRITE", **span})
        etcd.ask("auth/enable")

        mirror = await parts.mirror(early, lease=1)
        await mirror.wait_applied(await write(early, Put("after", b"")))
        root = etcd.ask("auth/authenticate", name="root", password="right")["token"]
        etcd.ask("auth/user/changepw", root, name="node", password="right")  # Voids its tokens.
        await mirror.wait_applied(
            await write(early, Put("new token", b"", await early.grant_lease(60)))
        )
        assert list(mirror.entries) == ["before logins", "after", "new token"]

        with pytest.raises(MetadataError, match="invalid user ID or password"):
            await client(password="wrong").get("k")
        with pytest.raises(MetadataSetupError, match="TLS: unable to get local issuer"):
            await client(ca="other_ca").get("k")
        with pytest.raises(MetadataUnavailableError):
            await client(certificate=None).get("k")
        with pytest.raises(MetadataError, match="CommonName"):
            await client(certificate="named").get("k")


@pytest.mark.parametrize("message", ["rpc not supported for learner", "not capable"])
@pytest.mark.parametrize(("status", "code"), [(503, 14), (400, 9)], ids=["etcd 3.5", "etcd 3.6"])
@on_loop
async def test_a_member_that_cannot_serve_yet_is_skipped(parts, status, code, message):
    asked = []

    async def refuse(request):
        asked.append(request.path)
        return web.json_response({"code": code, "message": f"etcdserver: {message}"}, status=status)

    async with RawTestServer(refuse) as learner:
        client = parts.client(f"http://127.0.0.1:{learner.port}", parts.etcd.url)
        await write(client, Put("first", b"1"))
        await write(client, Put("second", b"2"))

    assert parts.etcd.values(parts.prefix) == {"first": b"1", "second": b"2"}
    assert asked == ["/v3/kv/txn"]


def refusal_by(etcd, folder, **settings):
    """Return a node's last line. It would outlast the test if it went on waiting."""
    settings |= {"etcd": etcd.url, "cluster_secret": SECRET, "etcd_wait_seconds": 3600}
    with ExitStack() as stack:
        stack.callback(etcd.launch().stop)
        return NodeProcess(folder, "node", **settings).refusal()


def test_an_etcd_without_its_gateway_is_named_at_once(tmp_path):
    etcd = EtcdProcess(tmp_path, arguments=["--enable-grpc-gateway=false"])
    assert "start etcd with --enable-grpc-gateway" in refusal_by(etcd, tmp_path)


def test_a_server_certificate_without_client_auth_is_named_at_once(tmp_path):
    authority, ca, server, client = trustme.CA(), *[tmp_path / f"{n}.pem" for n in range(3)]
    leaf = authority.issue_cert("127.0.0.1")
    model = x509.load_pem_x509_certificate(leaf.cert_chain_pems[0].bytes())
    dates = model.not_valid_before_utc, model.not_valid_after_utc
    builder = x509.CertificateBuilder(model.issuer, model.subject, model.public_key(), 1, *dates)
    server_only = x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH])
    for extension in model.extensions:
        value = server_only if extension.oid == server_only.oid else extension.value
        builder = builder.add_extension(value, extension.critical)
    signed = builder.sign(load_pem_private_key(authority.private_key_pem.bytes(), None), SHA256())
    server.write_bytes(leaf.private_key_pem.bytes() + signed.public_bytes(Encoding.PEM))
    authority.cert_pem.write_to_path(ca)
    leaf.private_key_and_cert_chain_pem.write_to_path(client)
    arguments = [f"--cert-file={server}", f"--key-file={server}", f"--trusted-ca-file={ca}"]
    etcd = EtcdProcess(
        tmp_path, "etcd", [*arguments, "--client-cert-auth"], ssl.create_default_context()
    )

    refusal = refusal_by(etcd, tmp_path, etcd_tls_ca=ca, etcd_tls_certificate=client)

    assert "lacks the extended key usage clientAuth" in refusal


@on_loop
async def test_a_frozen_leader_is_left_without_waiting_for_a_timeout(parts, tmp_path):
    """With this lease, a request that waited for its timeout would outlast the test."""
    with etcd_members(tmp_path, 3) as members:
        members.sort(key=EtcdProcess.is_leader, reverse=True)
        urls = [member.url for member in members]
        at_leader, at_follower = (parts.client(*each, lease=3600) for each in (urls, urls[::-1]))
        mirror = await parts.mirror(at_leader, lease=3600)
        lease = await at_follower.grant_lease(3600)
        members[0].freeze()

        async def retry(request):
            while True:
                with suppress(MetadataUnavailableError):
                    return await request()
                await asyncio.sleep(0.05)

        # A follower passes both kinds of request to the leader, and keeps waiting for it.
        *revisions, is_renewed = await asyncio.gather(
            retry(partial(write, at_leader, Put("one", b""))),
            retry(partial(write, at_follower, Put("other", b""))),
            retry(partial(at_follower.renew_lease, lease)),
        )
        await mirror.wait_applied(max(revisions))
        assert is_renewed
        assert mirror.entries.keys() == {"one", "other"}
