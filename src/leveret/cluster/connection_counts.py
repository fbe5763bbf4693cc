"""Shares each node's connection counts, so that a limit on connections holds for the cluster.

Nobody waits for a count to arrive, so simultaneous connections on two nodes can exceed a limit.
"""

import asyncio

from msgspec import Struct

from leveret.broker.session.client import Client
from leveret.broker.session.connections import Connections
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
    """Broadcasts this node's counts, and sums the peers' into `Connections.peer_counts`."""

    def __init__(self, connections: Connections, members: Members) -> None:
        self._connections = connections
        self._members = members
        self._unsent: _Counts = {}
        self._by_peer: dict[str, _Counts] = {}
        connections.on_changed.append(self._on_client_changed)
        members.handle(_TOPIC, list[_Count], self._on_counts)
        members.on_up.append(self._send_all)
        members.on_down.append(self._forget_peer)

    def _on_client_changed(self, client: Client) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._broadcast_changes)
        self._unsent |= self._counts_for(client)

    def _broadcast_changes(self) -> None:
        unsent, self._unsent = self._unsent, {}
        self._members.broadcast(_TOPIC, _as_message(unsent))

    def _send_all(self, peer: Peer) -> None:
        counts: _Counts = {}
        for client in self._connections.all:
            counts |= self._counts_for(client)
        self._members.send(peer.name, _TOPIC, _as_message(counts))

    def _on_counts(self, peer: Peer, counts: list[_Count]) -> None:
        known, totals = self._by_peer.setdefault(peer.name, {}), self._connections.peer_counts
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

    def _counts_for(self, client: Client) -> _Counts:
        """Return the current counts of a client's virtual host and user."""
        return {
            ("vhost", client.vhost.name): len(self._connections.of_vhost(client.vhost)),
            ("user", client.user.name): len(self._connections.of_user(client.user)),
        }


def _as_message(counts: _Counts) -> list[_Count]:
    return [_Count(kind, to_bytes(name), count) for (kind, name), count in counts.items()]
