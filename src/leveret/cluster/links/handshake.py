"""How two nodes prove to each other that they have the cluster's secret.

    dialer:    MAGIC, its Greeting        listener:  its Greeting, or a refusal
    both:      TLS from here on, if both offer it and either finds the other beyond loopback
    dialer:    its proof                  listener:  its proof, or a refusal

With the operator's certificates, TLS begins before all that, and is not offered again.

A proof is an HMAC of the prover's role, both greetings and, under TLS, a certificate: the prover's
if it is the operator's, and otherwise the listener's. So it is good for no other connection, cannot
be reflected, and cannot be relayed by the holder of another certificate. Nor can an offer of TLS be
struck out. The dialer proves first: a stranger who connects gets nothing to guess against.
"""

import hmac
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Literal, TypeVar

import msgspec
from argon2.low_level import Type, hash_secret_raw
from msgspec import Struct

from leveret.cluster.errors import LinkError
from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.ephemeral_tls import EphemeralTls

VERSION: Final = 1
MAGIC: Final = b"LEVERET\n"
CONTROL: Final = "control"
FORWARDING: Final = "traffic"
REPLICATION: Final = "replication"
PROBE: Final = "probe"  # Only finds out who is there.

_PIECE_BYTES_MAX = 2048
_NONCE_BYTES = 32
_WRONG_SECRET = "the two nodes have different secrets, or something between them alters the link"

_S = TypeVar("_S", bound=Struct)


class Greeting(Struct, tag=True):
    version: int
    cluster: str
    purpose: str
    sender: str
    receiver: str
    boot_id: str
    booted_at: int  # A revision, which orders the boots of one node.
    nonce: bytes
    offers_tls: bool = False  # An earlier release sends neither of these.
    is_remote: bool = False  # The receiver's address is not on loopback.


class Proof(Struct, tag=True):
    mac: bytes
    clock_ms: int | None = None  # The sender's clock. An earlier release sends none.


class Refusal(Struct, tag=True):
    reason: str


@dataclass(frozen=True, repr=False)
class ClusterKeys:
    """Whoever reads etcd or the wire pays one Argon2 hash for each guess at the secret."""

    verifier: bytes  # Kept in etcd.
    plain_verifier: bytes  # Kept there instead, until the cluster encrypts its values.
    link: bytes
    values: bytes

    @classmethod
    def derive(cls, secret: str, cluster: str) -> "ClusterKeys":
        password = secret.encode(errors="surrogateescape")
        root = hash_secret_raw(password, cluster.encode(), 2, 19 << 10, 1, 32, Type.ID)
        purposes = b"encrypted verifier", b"verifier", b"link", b"values"
        return cls(*[hmac.digest(root, purpose, "sha256") for purpose in purposes])


@dataclass
class NodeIdentity:
    cluster: str
    name: str
    boot_id: str
    disk_id: str = ""
    key: bytes = b""
    booted_at: int = 0
    ephemeral_tls: EphemeralTls | None = None  # Unless the operator has given certificates.

    async def handshake_as_dialer(
        self, stream: PeerConnection, fingerprint: bytes, receiver: str, purpose: str
    ) -> Greeting:
        """As the dialer. Returns the listener's greeting."""
        stream.write([MAGIC])
        ours = _send(stream, own := self._greeting(stream, purpose, receiver))
        greeting, theirs = await _receive(stream, Greeting)
        self._require_meant_for_us(greeting)
        if (greeting.sender, greeting.purpose) != (receiver, purpose):
            raise LinkError(f"it is node {greeting.sender!r}")
        if self.ephemeral_tls and _agree_on_tls(own, greeting):
            await stream.start_tls(self.ephemeral_tls.as_dialer, is_listener=False)
            fingerprint = stream.peer_fingerprint
        sent_ms = _read_clock(stream)
        _send(stream, Proof(self._mac("dialer", ours + theirs, fingerprint), sent_ms))
        proof = await self._verify(stream, "listener", ours + theirs, stream.peer_fingerprint)
        _compare_clocks(stream, greeting.sender, proof, sent_ms)
        return greeting

    async def handshake_as_listener(
        self,
        stream: PeerConnection,
        fingerprint: bytes,
        require_welcome: Callable[[Greeting], None],
    ) -> Greeting:
        """As the listener. Returns the dialer's greeting."""
        if await stream.read(len(MAGIC)) != MAGIC:
            raise LinkError("it is no Leveret node, or only one of the two has a certificate")
        try:
            greeting, theirs = await _receive(stream, Greeting)
            self._require_meant_for_us(greeting)
            sent_ms = _read_clock(stream)
            ours = _send(stream, own := self._greeting(stream, greeting.purpose, greeting.sender))
            expected = stream.peer_fingerprint
            if self.ephemeral_tls and _agree_on_tls(own, greeting):
                await stream.start_tls(self.ephemeral_tls.as_listener, is_listener=True)
                expected = fingerprint = self.ephemeral_tls.fingerprint
            proof = await self._verify(stream, "dialer", theirs + ours, expected)
            require_welcome(greeting)
        except LinkError as error:
            _send(stream, Refusal(str(error)[:256]))
            raise
        _compare_clocks(stream, greeting.sender, proof, sent_ms)
        _send(stream, Proof(self._mac("listener", theirs + ours, fingerprint), _read_clock(stream)))
        return greeting

    def _greeting(self, stream: PeerConnection, purpose: str, receiver: str) -> Greeting:
        us = self.name, receiver, self.boot_id, self.booted_at
        tls = self.ephemeral_tls is not None, not stream.endpoint.is_loopback
        return Greeting(VERSION, self.cluster, purpose, *us, os.urandom(_NONCE_BYTES), *tls)

    def _require_meant_for_us(self, greeting: Greeting) -> None:
        if greeting.version != VERSION:
            raise LinkError(f"the nodes speak versions {greeting.version} and {VERSION}")
        if greeting.cluster != self.cluster:
            raise LinkError("the two nodes belong to different clusters")
        if greeting.receiver != self.name:
            raise LinkError(f"a link for node {greeting.receiver[:64]!r} reached another node")
        if len(greeting.purpose) + len(greeting.sender) > 512:
            raise LinkError("its greeting is malformed")

    async def _verify(
        self,
        stream: PeerConnection,
        role: Literal["dialer", "listener"],
        greetings: bytes,
        fingerprint: bytes,
    ) -> Proof:
        proof, _ = await _receive(stream, Proof)
        if not hmac.compare_digest(proof.mac, self._mac(role, greetings, fingerprint)):
            raise LinkError(_WRONG_SECRET)
        return proof

    def _mac(self, role: str, greetings: bytes, fingerprint: bytes) -> bytes:
        assert self.key
        return hmac.digest(self.key, role.encode() + greetings + fingerprint, "sha256")


def _read_clock(stream: PeerConnection) -> int:
    stream.scheduler.read_clock()
    return stream.scheduler.now_ms


def _compare_clocks(stream: PeerConnection, node: str, proof: Proof, sent_ms: int) -> None:
    """Record the peer's clock from its proof, which answers what was sent at `sent_ms`."""
    if proof.clock_ms is None:
        stream.scheduler.peer_clocks.note_outdated(node)
    else:
        stream.scheduler.peer_clocks.record_reading(
            node, proof.clock_ms, sent_ms, _read_clock(stream)
        )


def _agree_on_tls(one: Greeting, other: Greeting) -> bool:
    return one.offers_tls and other.offers_tls and (one.is_remote or other.is_remote)


def _send(stream: PeerConnection, piece: Struct) -> bytes:
    body = msgspec.msgpack.encode(piece)
    framed = len(body).to_bytes(2) + body
    stream.write([framed])
    return framed


async def _receive(stream: PeerConnection, kind: type[_S]) -> tuple[_S, bytes]:
    head = await stream.read(2)
    if (size := int.from_bytes(head)) > _PIECE_BYTES_MAX:
        raise LinkError("it is no Leveret node")
    body = await stream.read(size)
    try:
        piece = msgspec.msgpack.decode(body, type=kind | Refusal)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise LinkError("its handshake is malformed") from None
    if isinstance(piece, Refusal):
        raise LinkError(f"it refused: {piece.reason!r}")
    return piece, head + body
