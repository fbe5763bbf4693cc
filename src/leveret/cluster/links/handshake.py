"""The handshake in which two nodes prove to each other that they have the cluster's secret.

    dialer:    MAGIC, its Greeting        listener:  its Greeting, or a Refusal
    both:      TLS from here on, if either sees the other at an address beyond loopback
    dialer:    its Proof                  listener:  its Proof, or a Refusal

With the operator's certificates, TLS begins before all that, and is not started again. Each message
is its length in two bytes, and then MessagePack.

A proof is an HMAC of the prover's role, both greetings and, under TLS, a certificate: the prover's
if it is the operator's, and otherwise the listener's. So a proof is good for no other connection,
cannot be reflected, and cannot be relayed by the holder of another certificate. Nor can a proxy
prevent TLS by altering a greeting. The dialer proves first, so a client without the secret gets
nothing to test guesses against.
"""

import asyncio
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
from leveret.cluster.options import Timing

VERSION: Final = 1
MAGIC: Final = b"LEVERET\n"

# The purposes of a connection.
CONTROL: Final = "control"
FORWARDING: Final = "traffic"
REPLICATION: Final = "replication"
PROBE: Final = "probe"  # It only finds out whether the node runs, and ends after the handshake.

_MESSAGE_BYTES_MAX = 2048
_NONCE_BYTES = 32
_WRONG_SECRET = "the two nodes have different secrets, or something between them alters the link"

_Message = TypeVar("_Message", bound=Struct)
_Role = Literal["dialer", "listener"]


class Greeting(Struct, tag=True):
    """Says who the sender is, which node it wants, and what for."""

    version: int
    cluster: str
    purpose: str
    sender: str
    receiver: str
    boot_id: str
    booted_at: int  # The revision at which the sender registered. It orders one node's boots.
    nonce: bytes
    offers_tls: bool  # Only release 0.1 reads this, and starts no TLS without it.
    is_remote: bool  # The receiver's address is not on loopback.
    generation: int = 0  # Of the metadata store that the sender uses.


class Proof(Struct, tag=True):
    """Shows that the sender has the secret."""

    mac: bytes
    clock_ms: int | None = None  # The sender's clock. Release 0.1 sends none.


class Refusal(Struct, tag=True):
    """Tells the dialer why the listener is closing the connection."""

    reason: str


@dataclass(frozen=True, repr=False)
class ClusterKeys:
    """The keys that derive from the cluster's secret."""

    verifier: bytes  # Kept in the metadata store, so that a starting node can check its secret.
    plain_verifier: bytes  # Kept there instead, until the cluster encrypts its values.
    link: bytes  # Signs the proofs of the handshake.
    values: bytes  # Encrypts values in the metadata store.

    @classmethod
    def derive(cls, secret: str, cluster: str) -> "ClusterKeys":
        """Derive the keys with Argon2, which makes each guess at the secret expensive."""
        root = hash_secret_raw(
            secret.encode(errors="surrogateescape"),
            salt=cluster.encode(),
            time_cost=2,
            memory_cost=19 << 10,
            parallelism=1,
            hash_len=32,
            type=Type.ID,
        )
        purposes = b"encrypted verifier", b"verifier", b"link", b"values"
        return cls(*[hmac.digest(root, purpose, "sha256") for purpose in purposes])


@dataclass
class NodeIdentity:
    """Who this node is, and both sides of the handshake that proves it."""

    name: str
    boot_id: str  # Random, and new each time that the process starts.
    ephemeral_tls: EphemeralTls | None  # None if the operator has given certificates.
    # These are filled in while the node joins.
    disk_id: str = ""
    cluster: str = ""  # The cluster's UUID.
    generation: int = 0
    key: bytes = b""
    booted_at: int = 0

    async def handshake_as_dialer(
        self, connection: PeerConnection, fingerprint: bytes, receiver: str, purpose: str
    ) -> Greeting:
        """Authenticate an outgoing connection, and return the listener's greeting.

        `fingerprint` is that of this node's certificate, if the operator has given one.
        """
        connection.write([MAGIC])
        ours = self._greeting(connection, purpose, receiver)
        our_bytes = _send(connection, ours)
        theirs, their_bytes = await _receive(connection, Greeting)
        self._require_meant_for_us(theirs)
        if (theirs.sender, theirs.purpose) != (receiver, purpose):
            raise LinkError(f"it is node {theirs.sender!r}")
        if self.ephemeral_tls and (ours.is_remote or theirs.is_remote):
            await connection.start_tls(self.ephemeral_tls.dialer_context, is_listener=False)
            fingerprint = connection.peer_fingerprint
        greetings, sent_ms = our_bytes + their_bytes, _read_clock(connection)
        _send(connection, Proof(self._mac("dialer", greetings, fingerprint), sent_ms))
        proof = await self._verify(connection, "listener", greetings, connection.peer_fingerprint)
        _record_peer_clock(connection, theirs.sender, proof, sent_ms)
        return theirs

    async def handshake_as_listener(
        self,
        connection: PeerConnection,
        fingerprint: bytes,
        check_greeting: Callable[[Greeting], None],
    ) -> Greeting:
        """Authenticate an incoming connection, and return the dialer's greeting."""
        if await connection.read(len(MAGIC)) != MAGIC:
            raise LinkError("it is no Leveret node, or only one of the two has a certificate")
        try:
            theirs, their_bytes = await _receive(connection, Greeting)
            self._require_meant_for_us(theirs)
            sent_ms = _read_clock(connection)
            ours = self._greeting(connection, theirs.purpose, theirs.sender)
            greetings = their_bytes + _send(connection, ours)
            their_fingerprint = connection.peer_fingerprint
            if self.ephemeral_tls and (ours.is_remote or theirs.is_remote):
                context, fingerprint = self.ephemeral_tls.listener_credentials
                await connection.start_tls(context, is_listener=True)
                their_fingerprint = fingerprint
            proof = await self._verify(connection, "dialer", greetings, their_fingerprint)
            check_greeting(theirs)
        except LinkError as error:
            _send(connection, Refusal(str(error)[:256]))
            raise
        _record_peer_clock(connection, theirs.sender, proof, sent_ms)
        mac = self._mac("listener", greetings, fingerprint)
        _send(connection, Proof(mac, _read_clock(connection)))
        return theirs

    def _greeting(self, connection: PeerConnection, purpose: str, receiver: str) -> Greeting:
        return Greeting(
            version=VERSION,
            cluster=self.cluster,
            purpose=purpose,
            sender=self.name,
            receiver=receiver,
            boot_id=self.boot_id,
            booted_at=self.booted_at,
            nonce=os.urandom(_NONCE_BYTES),
            offers_tls=self.ephemeral_tls is not None,
            is_remote=not connection.endpoint.is_loopback,
            generation=self.generation,
        )

    def _require_meant_for_us(self, greeting: Greeting) -> None:
        if greeting.version != VERSION:
            raise LinkError(f"the nodes speak versions {greeting.version} and {VERSION}")
        if greeting.cluster != self.cluster:
            raise LinkError("the two nodes belong to different clusters")
        if greeting.generation != self.generation:
            raise LinkError("etcd has been rebuilt, and one of the two has not restarted since")
        if greeting.receiver != self.name:
            raise LinkError(f"a link for node {greeting.receiver[:64]!r} reached another node")
        if len(greeting.purpose) + len(greeting.sender) > 512:
            raise LinkError("its greeting is malformed")

    async def _verify(
        self, connection: PeerConnection, role: _Role, greetings: bytes, fingerprint: bytes
    ) -> Proof:
        """Read the proof of the peer, which has `role`. Raise `LinkError` if it is wrong."""
        proof, _ = await _receive(connection, Proof)
        if not hmac.compare_digest(proof.mac, self._mac(role, greetings, fingerprint)):
            raise LinkError(_WRONG_SECRET)
        return proof

    def _mac(self, role: _Role, greetings: bytes, fingerprint: bytes) -> bytes:
        assert self.key
        return hmac.digest(self.key, role.encode() + greetings + fingerprint, "sha256")


def handshake_timeout(timing: Timing) -> asyncio.Timeout:
    """Return the time limit for connecting, TLS and the handshake together."""
    return asyncio.timeout(max(timing.silence_timeout, 2))


def _read_clock(connection: PeerConnection) -> int:
    connection.scheduler.read_clock()
    return connection.scheduler.now_ms


def _record_peer_clock(connection: PeerConnection, node: str, proof: Proof, sent_ms: int) -> None:
    """Record the peer's clock from its proof, which answers what was sent at `sent_ms`."""
    clocks = connection.scheduler.peer_clocks
    if proof.clock_ms is None:
        clocks.note_outdated(node)
    else:
        clocks.record_reading(node, proof.clock_ms, sent_ms, _read_clock(connection))


def _send(connection: PeerConnection, message: Struct) -> bytes:
    """Send a message, and return the bytes that were sent."""
    body = msgspec.msgpack.encode(message)
    framed = len(body).to_bytes(2) + body
    connection.write([framed])
    return framed


async def _receive(connection: PeerConnection, kind: type[_Message]) -> tuple[_Message, bytes]:
    """Return the next message, and the bytes that it arrived as."""
    header = await connection.read(2)
    if (size := int.from_bytes(header)) > _MESSAGE_BYTES_MAX:
        raise LinkError("it is no Leveret node")
    body = await connection.read(size)
    try:
        message = msgspec.msgpack.decode(body, type=kind | Refusal)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise LinkError("its handshake is malformed") from None
    if isinstance(message, Refusal):
        raise LinkError(f"it refused: {message.reason!r}")
    return message, header + body
