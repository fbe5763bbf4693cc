"""Shares each node's connection counts, so that a limit on connections holds for the cluster.

Nobody waits for a count to arrive, so simultaneous connections on two nodes can exceed a limit.
"""

import asyncio

from msgspec import Struct

from leveret.broker.broker import Broker
from leveret.broker.session.client import Client
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.message.table import to_bytes, to_text

_TOPIC = "census.connections"

_Counts = dict[tuple[str, str], int]  # By "vhost" or "user", and its name.


class _Count(Struct, array_like=True):
    """The number of connections that one virtual host or user has on the sender."""

    kind: str
    name: bytes  # It need not be UTF-8.
    connections: int


class ConnectionCounts:
    """Broadcasts this node's counts, and sums the peers' into `Broker.peer_connection_counts`."""

    def __init__(self, broker: Broker, members: Members) -> None:
        self._broker = broker
        self._members = members
        self._unsent: _Counts = {}
        self._by_peer: dict[str, _Counts] = {}
        broker.on_clients_changed.append(self._on_client_changed)
        members.handle(_TOPIC, list[_Count], self._on_counts)
        members.on_up.append(self._send_all)
        members.on_down.append(self._forget_peer)

    def _on_client_changed(self, client: Client) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._broadcast_changes)
        self._unsent |= _counts_for(client)

    def _broadcast_changes(self) -> None:
        unsent, self._unsent = self._unsent, {}
        self._members.broadcast(_TOPIC, _as_message(unsent))

    def _send_all(self, peer: Peer) -> None:
        counts: _Counts = {}
        for client in self._broker.clients:
            counts |= _counts_for(client)
        self._members.send(peer.name, _TOPIC, _as_message(counts))

    def _on_counts(self, peer: Peer, counts: list[_Count]) -> None:
        known, totals = self._by_peer.setdefault(peer.name, {}), self._broker.peer_connection_counts
        for count in counts:
            key = count.kind, to_text(count.name)
            totals[key] = totals.get(key, 0) + count.connections - known.get(key, 0)
            known[key] = count.connections
            for table in (known, totals):
                if not table[key]:
                    del table[key]

    def _forget_peer(self, peer: Peer) -> None:
        self._on_counts(peer, _as_message(dict.fromkeys(self._by_peer.get(peer.name, {}), 0)))
        del self._by_peer[peer.name]


def _as_message(counts: _Counts) -> list[_Count]:
    return [_Count(kind, to_bytes(name), count) for (kind, name), count in counts.items()]


def _counts_for(client: Client) -> _Counts:
    """Return the current counts of a client's virtual host and user."""
    vhost, user = client.vhost, client.user
    return {("vhost", vhost.name): len(vhost.clients), ("user", user.name): len(user.clients)}
