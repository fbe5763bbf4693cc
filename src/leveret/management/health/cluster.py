"""Observes the conditions of etcd and of the links between nodes, and fetches those of peers."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from leveret.broker.errors import RefusalError
from leveret.broker.flow_control import LOW_ON_DISK
from leveret.cluster.builtin_etcd.plan import ClusterView
from leveret.cluster.errors import (
    ClusterError,
    MetadataError,
    MetadataUnavailableError,
    PeerDownError,
)
from leveret.cluster.membership.peer import Peer
from leveret.cluster.membership.publish_hold import HoldScope
from leveret.cluster.node import ClusterNode
from leveret.management.health.conditions import Condition, Observations

_TOPIC = "health.conditions"
_ASK_SECONDS = 2
_UNANSWERED_WRITES_MAX = 2  # One may have gone to the only member of etcd that is down.


class ClusterObserver:
    """Looks at the cluster from this node. Its answers come from memory, so they never wait."""

    def __init__(self, cluster: ClusterNode, local: Callable[[], list[Condition]]) -> None:
        self._cluster = cluster
        self._members = members = cluster.members
        self._write_error: MetadataError | None = None  # Of the last probe.
        self._unanswered_writes = 0
        self._reports: dict[str, list[Condition]] = {}
        members.handle(_TOPIC, type(None), lambda _peer, _body: local())

    def observe(self, found: Observations) -> None:
        members, peers = self._members, self._members.peers.values()
        problem, refusal = self._etcd_problem(), self._etcd_refusal()
        found.add("etcd_unavailable", problem, problem or "")
        if not self._cluster.has_joined:
            return
        if problem is None:
            found.add("etcd_alarm", refusal, refusal or "")
            self._observe_etcd_members(found)
        pause_reason, hold = members.pause_reason, members.routing_lease.publish_hold
        found.add("node_paused", pause_reason, pause_reason or "")
        found.add("publishers_held", hold.scope is not HoldScope.NOTHING and pause_reason is None)
        found.add("node_drained", self._cluster.maintenance.is_node_drained(members.local_name))
        down = sorted(peer.name for peer in peers if not peer.is_up)
        found.add("nodes_down", down, nodes=", ".join(down))
        unreachable = [peer for peer in peers if self._is_unreachable(peer)]
        found.add(
            "nodes_unreachable",
            unreachable,
            "; ".join(
                f"{peer.record.host}:{peer.record.port}: {peer.dial_error}" for peer in unreachable
            ),
            nodes=", ".join(peer.name for peer in unreachable),
        )

    def is_etcd_writable(self) -> bool:
        return self._etcd_problem() is None and self._etcd_refusal() is None

    def fingerprint(self) -> object:
        """Return a value that changes when queues may have gone down or come back with a node."""
        peers = self._members.peers.values()
        links = [(peer.is_serving, len(peer.data_links)) for peer in peers]
        return links, self.is_etcd_writable(), self._cluster.has_joined

    def conditions_of(self, peer: Peer) -> list[Condition]:
        """Return what a peer last reported. Of an earlier release, only its alarm is known."""
        if not peer.is_up:
            return []
        if peer.name in self._reports:
            return self._reports[peer.name]
        found = Observations(peer.name)
        found.add("disk_alarm" if peer.alarm == LOW_ON_DISK else "memory_alarm", peer.alarm)
        return list(filter(None, found.values()))

    async def ask_peers(self) -> None:
        names = list(self._members.peers)
        answers = zip(names, await asyncio.gather(*map(self._ask, names)), strict=True)
        self._reports = {name: answer for name, answer in answers if answer is not None}

    async def probe_etcd(self) -> None:
        """Find out whether etcd takes writes. A full one still renews leases and answers reads."""
        if not self._cluster.has_joined:
            return
        try:
            await self._members.metadata.probe_write()
            self._write_error = None
        except MetadataError as error:
            self._write_error = error
        except ClusterError:  # The node is stopping because of it.
            return
        is_unanswered = isinstance(self._write_error, MetadataUnavailableError)
        self._unanswered_writes = self._unanswered_writes + 1 if is_unanswered else 0

    async def _ask(self, node: str) -> list[Condition] | None:
        with contextlib.suppress(PeerDownError, RefusalError, msgspec.ValidationError):
            try:
                async with asyncio.timeout(_ASK_SECONDS):
                    return await self._members.call(node, _TOPIC, None, list[Condition])
            except TimeoutError:
                return self._reports.get(node)
        return None

    def _observe_etcd_members(self, found: Observations) -> None:
        etcd = self._cluster.builtin_etcd
        view = ClusterView([], [], 0) if etcd is None else etcd.view()
        if not view.has_quorum():  # That is `etcd_unavailable`, and no member's fault is known.
            return
        problems = {each.node: each.problem for each in view.voters() if each.node and each.problem}
        own_problem = "" if etcd is None else etcd.local_problem()
        if own_problem and self._members.local_name in problems:
            problems[self._members.local_name] = own_problem
        detail = "; ".join(f"{node}: {problem}" for node, problem in sorted(problems.items()))
        found.add("etcd_members_down", problems, detail, nodes=", ".join(sorted(problems)))
        count = view.missing_count()
        found.add("etcd_members_missing", count, own_problem, count=count)

    def _etcd_refusal(self) -> str | None:
        """Return the error with which etcd refused the last probe, if it answered and refused."""
        error = self._write_error
        return None if error is None or self._unanswered_writes else str(error)

    def _etcd_problem(self) -> str | None:
        """Return why etcd is out of reach, or None if it answers."""
        if self._unanswered_writes > _UNANSWERED_WRITES_MAX:
            return str(self._write_error)
        problem = self._members.node_lease.problem
        return None if problem == self._etcd_refusal() else problem

    def _is_unreachable(self, peer: Peer) -> bool:
        """Return whether a peer is running, but this node cannot connect to it.

        A dead peer's lease would have ended by now, so one that still has its lease is running.
        """
        is_overdue = self._members.now() - peer.last_seen_at() > peer.timing.node_lease
        is_running = peer.is_live and not peer.seems_dead and self._etcd_problem() is None
        return is_running and is_overdue and not peer.is_up and bool(peer.dial_error)
