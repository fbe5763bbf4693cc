"""What operators and plugins are told of the cluster's nodes."""

import hashlib
from collections.abc import Callable

from leveret.cluster.membership.members import Members
from leveret.cluster.membership.records import NODE_PREFIX, NodeRecord, read_json


def address_of(members: Members, node: str) -> str:
    entry = members.mirror.entries.get(NODE_PREFIX + node)
    if entry is None:
        return ""
    record = read_json(entry, NodeRecord)
    return (
        f"[{record.host}]:{record.port}" if ":" in record.host else f"{record.host}:{record.port}"
    )


def unreachable_nodes(members: Members) -> list[str]:
    """The nodes that seem to run, and have no link with this one."""
    return [node for node in _live_peers(members) if not members.peers[node].is_up]


def _working_nodes(members: Members) -> list[str]:
    """By their leases, so that two nodes agree on it even if they cannot reach each other."""
    return _live_peers(members) + ([members.local_name] if members.pause_reason is None else [])


def node_for(members: Members, key: str) -> str | None:
    """Rendezvous hashing: when a node comes or goes, only its own keys move."""

    def weight(node: str) -> bytes:
        return hashlib.sha256(f"{node}\0{key}".encode(errors="surrogatepass")).digest()

    return max(_working_nodes(members), key=weight, default=None)


def watch_working_nodes(members: Members, changed: Callable[[], None]) -> None:
    known = _working_nodes(members)

    def review() -> None:
        if known != _working_nodes(members):
            known[:] = _working_nodes(members)
            changed()

    members.monitor.on_review.append(review)


def _live_peers(members: Members) -> list[str]:
    return sorted(name for name, peer in members.peers.items() if peer.is_live and not peer.is_dead)
