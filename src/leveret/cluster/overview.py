"""Answers the questions of operators and plugins about the cluster's nodes."""

import hashlib
from collections.abc import Callable

from leveret.cluster.membership.members import Members
from leveret.cluster.membership.records import NODE_PREFIX, MemberRecord, read_json


def address_of(members: Members, node: str) -> str:
    """Return the `host:port` of a node's cluster port, or "" if there is no such node."""
    entry = members.mirror.entries.get(NODE_PREFIX + node)
    if entry is None:
        return ""
    record = read_json(entry, MemberRecord)
    host = f"[{record.host}]" if ":" in record.host else record.host
    return f"{host}:{record.port}"


def unreachable_nodes(members: Members) -> list[str]:
    """Return the nodes that seem to be running, but have no link with this one."""
    return [node for node in _live_peers(members) if not members.peers[node].is_up]


def node_for(members: Members, key: str) -> str | None:
    """Return the working node that is responsible for `key`, or None if no node is working.

    This is rendezvous hashing: when a node comes or goes, only its own keys move.
    """

    def weight(node: str) -> bytes:
        return hashlib.sha256(f"{node}\0{key}".encode(errors="surrogatepass")).digest()

    return max(_working_nodes(members), key=weight, default=None)


def watch_working_nodes(members: Members, on_change: Callable[[], None]) -> None:
    """Call `on_change` whenever `node_for` may give other answers."""
    known = _working_nodes(members)

    def reevaluate() -> None:
        nonlocal known
        if known != (current := _working_nodes(members)):
            known = current
            on_change()

    members.on_reevaluated.append(reevaluate)


def _working_nodes(members: Members) -> list[str]:
    """Return the nodes that hold a lease. Two nodes agree on this even without a link."""
    return _live_peers(members) + ([members.local_name] if members.pause_reason is None else [])


def _live_peers(members: Members) -> list[str]:
    peers = members.peers.items()
    return sorted(name for name, peer in peers if peer.is_live and not peer.seems_dead)
