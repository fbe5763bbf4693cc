"""Chooses which member claims the lead of a queue that has no leader.

Any in-sync replica may safely claim at any moment, and nobody votes: etcd's compare-and-swap picks
one winner. Members poll each other first so that the longest replica claims, and no other has to be
rebuilt. The poll also keeps a replica that was restored from a backup from losing later commits.
"""

from leveret.cluster.replication.protocol.interfaces import Replica
from leveret.cluster.replication.protocol.messages import Status, StatusRequest
from leveret.cluster.replication.protocol.state import MemberState


class Election:
    """One member's rounds of polling, from the loss of a leader to the group's next revision."""

    def __init__(self, member: MemberState) -> None:
        self._member = member
        self._env = member.env
        self._began_at = self._polled_at = self._env.now()
        self._eligible_since: float | None = None  # Since when it only waits for better candidates.
        self._polled: list[str] = []
        self._statuses: dict[str, Status] = {}
        self._poll_all()

    def on_status(self, node: str, status: Status) -> None:
        if status.epoch == self._member.group.epoch and node in self._polled:
            self._statuses[node] = status

    def on_status_request(self, node: str) -> None:
        """Poll a node again, since its own request shows that it has lost the leader too."""
        status = self._statuses.get(node)
        if node in self._polled and (status is None or status.has_leader):
            self._statuses.pop(node, None)
            self._polled_at = self._env.now()
            self._env.send(node, StatusRequest(self._member.group.epoch))

    def on_link(self, node: str) -> None:
        if self._env.is_up(node):
            self._poll_all()

    def reconcile(self, replica: Replica) -> None:
        """Claim the lead with this node's in-sync replica, poll again, or wait."""
        member, env = self._member, self._env
        waited = env.now() - self._polled_at
        have_answered = all(node in self._statuses or not env.is_up(node) for node in self._polled)
        if not have_answered and waited < member.timing.poll_interval:
            return
        if self._should_claim(replica):
            member.propose_epoch(env.node, replica, self._in_sync_without_lost_nodes(replica))
        elif waited >= self._round_seconds():
            self._poll_all()

    def _is_available(self, node: str) -> bool:
        """Return whether a node has a link, and a lease with which to hear of a new epoch."""
        return self._env.is_up(node) and self._env.boot_id_of(node) != ""

    def _round_seconds(self) -> float:
        """Return the time between polls. It starts short, as others may be about to notice too."""
        timing, elapsed = self._member.timing, self._env.now() - self._began_at
        return min(timing.poll_interval / 5 + elapsed / 4, timing.follower_timeout)

    def _poll_all(self) -> None:
        group, env = self._member.group, self._env
        self._polled = [
            node for node in group.nodes if node != env.node and self._is_available(node)
        ]
        self._polled_at, self._statuses = env.now(), {}
        for node in self._polled:
            env.send(node, StatusRequest(group.epoch))

    def _should_claim(self, replica: Replica) -> bool:
        """Return whether to claim now. Each better candidate gets some time to claim first."""
        member, now = self._member, self._env.now()
        could_commit = 1 + sum(map(self._is_available, self._polled)) >= member.group.minimum
        # Another member still has a leader, or knows of a commit that this replica lacks.
        is_overruled = any(
            status.has_leader or status.commit_index > replica.index
            for status in self._statuses.values()
        )
        if not could_commit or is_overruled or self._may_be_outdated(replica):
            self._eligible_since = None
            return False
        if self._eligible_since is None:
            self._eligible_since = now
        own_rank = self._rank(self._env.node, member.candidate_index())
        better = sum(
            self._rank(node, status.index) > own_rank for node, status in self._statuses.items()
        )
        return now - self._eligible_since >= better * member.timing.follower_timeout / 2

    def _may_be_outdated(self, replica: Replica) -> bool:
        """Return whether a replica from a backup has yet to hear that no in-sync one is longer."""
        others = set(self._member.group.in_sync.values()) - {self._env.node}
        return replica.is_restored and any(
            node not in self._statuses or self._statuses[node].index > replica.index
            for node in others
        )

    def _rank(self, node: str, index: int) -> tuple[int, bool, int]:
        """Return how good a candidate is. The tie-break spreads a lost node's queues evenly."""
        nodes = self._member.group.nodes
        tie_break = (nodes.index(node) + self._member.seed) % len(nodes) if node in nodes else -1
        return index, self._env.may_lead(node), tie_break

    def _in_sync_without_lost_nodes(self, own_replica: Replica) -> dict[int, str]:
        """Return the in-sync set less the unavailable nodes, as far as the minimum allows."""
        group = self._member.group
        in_sync = dict(group.in_sync)
        for replica_id, node in group.in_sync.items():
            is_lost = replica_id != own_replica.id and not self._is_available(node)
            if is_lost and len(in_sync) > group.minimum:
                del in_sync[replica_id]
        return in_sync
