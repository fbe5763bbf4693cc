"""One node's part in one replicated queue, and the entry point of the state machine.

A member is always ready to follow. Besides that, it leads if etcd names this process, runs an
election if the group has no reachable leader, or runs recovery if etcd was restored from a backup.
"""

from leveret.cluster.replica_group import ReplicaGroup
from leveret.cluster.replication.protocol.election import Election
from leveret.cluster.replication.protocol.follower import Follower
from leveret.cluster.replication.protocol.interfaces import Environment, Replica
from leveret.cluster.replication.protocol.leader import Leader
from leveret.cluster.replication.protocol.messages import (
    Fenced,
    FromFollower,
    LastInSync,
    ReplicationMessage,
    Status,
    StatusRequest,
)
from leveret.cluster.replication.protocol.recovery import GroupRecovery
from leveret.cluster.replication.protocol.state import GroupTiming, MemberState
from leveret.cluster.replication.protocol.throttle import CatchUpThrottle


class GroupMember(MemberState):
    """Takes the events for one queue, and chooses this node's role. `reconcile` starts it."""

    def __init__(
        self,
        env: Environment,
        replicas: list[Replica],
        group: ReplicaGroup,
        revision: int,
        throttle: CatchUpThrottle,
        timing: GroupTiming,
        seed: int,
    ) -> None:
        super().__init__(env, replicas, group, revision, throttle, timing, seed)
        self.leader: Leader | None = None  # Set while this node leads.
        self.follower = self.new_follower()
        self._election: Election | None = None
        self._recovery = self.new_recovery(None) if group.needs_recovery else None
        self._last_led_epoch = -1
        self._poll_leader_at = 0.0

    # The simulation overrides these with faulty roles, to show that its checks catch them.

    def new_leader(self, replica: Replica) -> Leader:
        return Leader(self, replica)

    def new_follower(self) -> Follower:
        return Follower(self)

    def new_recovery(self, last_in_sync: LastInSync | None) -> GroupRecovery:
        return GroupRecovery(self, last_in_sync)

    # Events

    def on_group(self, group: ReplicaGroup, revision: int) -> None:
        """Take a new version of the group from etcd."""
        if revision <= self.revision:
            return
        if group.forced_epoch != self.group.forced_epoch:
            self.commit_index = -1  # An operator has accepted the loss of committed entries.
        self._recovery = self.new_recovery(self._last_in_sync()) if group.needs_recovery else None
        self.group, self.revision, self._proposed_nodes = group, revision, set()
        self._drop_proposal()
        self._election = None
        self._poll_leader_at = 0.0
        leader = self.leader
        if leader is not None and (group.epoch != leader.epoch or not self._is_named_leader()):
            self._step_down()
        self.follower.on_group()
        self.discard_spare_replicas()
        self.reconcile()

    def on_link(self, node: str) -> None:
        """React to a link that has come up or gone down. Messages in flight may be lost."""
        self.follower.on_link(node)
        if node in self.group.nodes:
            self._poll_leader_at = 0.0
            if self.leader is not None:
                self.leader.end_session(node)
            if self._election is not None:
                self._election.on_link(node)
            self.reconcile()

    def on_message(self, node: str, message: ReplicationMessage) -> None:
        leader = self.leader
        if isinstance(message, FromFollower):
            if leader is not None:
                leader.receive(node, message)
        elif isinstance(message, StatusRequest):
            self._on_status_request(node, message)
        elif isinstance(message, Status):
            self._on_status(node, message)
        else:
            if leader is not None and message.epoch > leader.epoch:
                self._step_down()
            if not isinstance(message, Fenced):
                self.follower.receive(node, message)

    def on_replica_damaged(self) -> None:
        """Stop using a replica that was found damaged."""
        if self.leader is not None and self.leader.replica.is_damaged:
            self._step_down()
        if self.follower.replica is not None and self.follower.replica.is_damaged:
            self.follower.abort_session()
        if self.in_sync_replica() is None:
            self._drop_proposal()  # It might leave only the damaged replica in sync.
        self.reconcile()

    def tick(self) -> bool:
        """Act on the passing of time. Return whether more ticks are needed."""
        if self.leader is None and self._has_leader():
            self._drop_proposal()  # The leader is back, so a claim is no longer needed.
        if self._resend_at is not None and self.env.now() >= self._resend_at:
            assert self.proposal is not None
            self.propose(self.proposal)
        self.reconcile()
        return (
            (self._awaits_leader() if self.leader is None else not self.leader.is_idle())
            or (self._recovery is not None and self._recovery.best_replica() is not None)
            or self._election is not None
            or self._resend_at is not None
        )

    def reconcile(self) -> None:
        """Take the role that the group calls for, and let it act.

        Call this also when the target placement changes, or the set of nodes that may lead.
        """
        if self._recovery is not None:
            self._recovery.reconcile()
            return
        replica, epoch = self.in_sync_replica(), self.group.epoch
        if self.leader is None and self._is_named_leader():
            if replica is not None and self._last_led_epoch < epoch and self.fence_epoch() <= epoch:
                self._lead(replica)
            elif self.proposal is None:
                self.resign()
        if self.leader is not None:
            self.leader.reconcile()
            return
        self._poll_leader()
        if replica is None or self._has_leader() or self._is_named_leader():
            self._election = None
        elif self.proposal is None:
            self._election = self._election or Election(self)
            self.env.request_ticks()
            self._election.reconcile(replica)

    def close(self) -> None:
        """Give up every role, since the queue is deleted or the node stops."""
        self._step_down()
        self.follower.end_session()
        self._drop_proposal()
        self._election = self._recovery = None

    def discard_spare_replicas(self) -> None:
        group = self.group
        if group.needs_recovery:
            return
        in_use = self.leader.replica if self.leader else self.follower.replica
        is_removed = self._is_removed()
        if is_removed:
            self.follower.end_session()
        # A damaged replica is kept for repair until the one that replaces it is in sync.
        is_replaced = in_use is not None and in_use.id in group.in_sync
        for replica in [replica for replica in self.replicas if replica.id not in group.in_sync]:
            is_unused = in_use is not None and replica is not in_use
            if is_removed or (is_unused and (is_replaced or not replica.is_damaged)):
                self.replicas.remove(replica)
                replica.discard()

    def _on_status_request(self, node: str, request: StatusRequest) -> None:
        status = Status(
            epoch=self.group.epoch,
            index=self.candidate_index(),
            commit_index=self.commit_index,
            has_leader=self._has_leader(),
            revision=self.revision,
            recovery=None if self._recovery is None else self._recovery.own_status(),
        )
        self.env.send(node, status)
        if self.leader is not None:
            self.leader.repeat_begin_session(node)
        if self._election is not None and request.epoch == self.group.epoch:
            self._election.on_status_request(node)

    def _on_status(self, node: str, status: Status) -> None:
        if status.has_leader and (node, status.epoch) == (self.group.leader, self.group.epoch):
            self.on_leader_heard(status.epoch, status.revision)
        if self._election is not None:
            self._election.on_status(node, status)
            self.reconcile()
        if self._recovery is not None:
            self._recovery.on_status(node, status)
            self.reconcile()

    def _last_in_sync(self) -> LastInSync | None:
        """Return the nodes that were in sync just before a restore of etcd.

        Return None if that is uncertain, as when this node's last process may have proposed others.
        """
        group = self.group
        if group.needs_recovery or (group.leader == self.env.node and not self._is_named_leader()):
            return None
        return LastInSync(self.revision, {*group.in_sync.values(), *self._proposed_nodes})

    def _is_removed(self) -> bool:
        """Return whether this node has certainly been removed from the group.

        Its absence is not enough: a watch that lags may show a time before the leader added it.
        And a replica from a backup may be the last one, so it stays until a leader has been heard.
        """
        group, (epoch, revision) = self.group, self._latest_from_leader
        if self.env.node in group.nodes:
            return False
        if epoch < group.epoch and any(replica.is_restored for replica in self.replicas):
            return False
        fence_epoch = self.fence_epoch()
        return fence_epoch < group.epoch or (fence_epoch <= epoch and revision <= self.revision)

    def _poll_leader(self) -> None:
        """Prompt a leader that has not been heard in this epoch.

        Its `BeginSession` may have come before this member existed, and is then sent again. If
        this node was removed from the group instead, the leader's `Status` shows that.
        """
        if self._awaits_leader() and self.env.now() >= self._poll_leader_at:
            self._poll_leader_at = self.env.now() + self.timing.follower_timeout / 2
            self.env.send(self.group.leader, StatusRequest(self.group.epoch))
            self.env.request_ticks()

    def _awaits_leader(self) -> bool:
        """Return whether another node leads, and has not been heard in this epoch."""
        heard_epoch, _ = self._latest_from_leader
        return heard_epoch < self.group.epoch and self.leader is None and self._has_leader()

    def _is_named_leader(self) -> bool:
        """Return whether etcd names this very process as the leader."""
        return (self.group.leader, self.group.boot_id) == (self.env.node, self.env.boot_id)

    def _has_leader(self) -> bool:
        """Return whether the leader that etcd names is running, and within reach."""
        leader, env = self.group.leader, self.env
        if leader in (env.node, ""):
            return self.leader is not None
        return env.is_up(leader) and env.boot_id_of(leader) == self.group.boot_id

    def _lead(self, replica: Replica) -> None:
        self._last_led_epoch, self._election = self.group.epoch, None
        self.follower.on_leading()
        self.leader = self.new_leader(replica)
        self.leader.begin()
        self.discard_spare_replicas()

    def _step_down(self) -> None:
        leader, self.leader = self.leader, None
        if leader is not None:
            leader.end()
