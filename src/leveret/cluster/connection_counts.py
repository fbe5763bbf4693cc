"""How many connections the other nodes have, so that a limit on them holds for the cluster.

Nobody waits for a count to arrive. Connections made at one moment on two nodes can pass a limit.
"""

import asyncio

from leveret.broker.broker import Broker
from leveret.broker.session.client import Client
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.message.table import to_bytes, to_text

_TOPIC = "census.connections"

_Subject = tuple[str, str]  # "vhost" or "user", and its name.
_Counts = list[tuple[str, bytes, int]]  # A name need not be UTF-8.


class ConnectionCounts:
    def __init__(self, broker: Broker, members: Members) -> None:
        self._broker = broker
        self._members = members
        self._unsent: dict[_Subject, int] = {}
        self._theirs: dict[str, dict[_Subject, int]] = {}  # By node.
        broker.on_clients_changed.append(self._note)
        members.handle(_TOPIC, _Counts, self._hear)
        members.on_up.append(self._tell_all)
        members.on_down.append(self._forget)

    def _note(self, client: Client) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send)
        self._unsent |= _counts_with(client)

    def _send(self) -> None:
        unsent, self._unsent = self._unsent, {}
        self._members.broadcast(_TOPIC, _packed(unsent))

    def _tell_all(self, peer: Peer) -> None:
        counts: dict[_Subject, int] = {}
        for client in self._broker.clients:
            counts |= _counts_with(client)
        self._members.send(peer.name, _TOPIC, _packed(counts))

    def _hear(self, peer: Peer, counts: _Counts) -> None:
        known, totals = self._theirs.setdefault(peer.name, {}), self._broker.peer_connection_counts
        for kind, name, count in counts:
            subject = kind, to_text(name)
            totals[subject] = totals.get(subject, 0) + count - known.get(subject, 0)
            known[subject] = count
            for table in (known, totals):
                if not table[subject]:
                    del table[subject]

    def _forget(self, peer: Peer) -> None:
        self._hear(peer, _packed(dict.fromkeys(self._theirs.get(peer.name, {}), 0)))
        del self._theirs[peer.name]


def _packed(counts: dict[_Subject, int]) -> _Counts:
    return [(kind, to_bytes(name), count) for (kind, name), count in counts.items()]


def _counts_with(client: Client) -> dict[_Subject, int]:
    vhost, user = client.vhost, client.user
    return {("vhost", vhost.name): len(vhost.clients), ("user", user.name): len(user.clients)}
