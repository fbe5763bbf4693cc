"""What a member knows of its replica group, and how it proposes a change to that."""

from abc import ABC, abstractmethod

from msgspec import Struct
from msgspec.structs import replace

from leveret.cluster.replica_group import EPOCH_GAP, ReplicaGroup
from leveret.cluster.replication.protocol.interfaces import Environment, Replica
from leveret.cluster.replication.protocol.throttle import CatchUpThrottle


class GroupTiming(Struct, frozen=True):
    """Timeouts in seconds. They affect how soon service returns, and never what is safe."""

    follower_timeout: float = 2  # A follower that owes progress for this long is dropped.
    resign_timeout: float = 10  # A leader that cannot commit for this long resigns.
    poll_interval: float = 0.25
    resend_interval: float = 0.2  # Between the attempts at one proposal.


class MemberState(ABC):
    """The part of a `GroupMember` that its leader, follower, election and recovery all use."""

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
        self.env = env
        self.replicas = replicas  # Those on this node, oldest first.
        self.group = group
        self.revision = revision  # The group's, in etcd.
        self.throttle = throttle
        self.timing = timing
        self.seed = seed  # Breaks ties in elections. It is the same on every node.
        self.commit_index = -1  # The highest that this node knows of.
        # The compare-and-swap in flight. Only a new revision shows what became of it.
        self.proposal: ReplicaGroup | None = None
        self._resend_at: float | None = None
        self._proposed_nodes: set[str] = set()  # Those proposed as in sync at this revision.
        self._latest_from_leader = (-1, -1)  # The highest epoch and revision that it has sent.
        self._is_disk_suspect = False

    @abstractmethod
    def discard_spare_replicas(self) -> None:
        """Delete the replicas on this node that etcd or a leader has shown to be of no use."""

    def fence_epoch(self) -> int:
        """Return the highest epoch that any replica on this node has seen."""
        return max([replica.fence_epoch for replica in self.replicas], default=0)

    def highest_epoch(self) -> int:
        return max(self.fence_epoch(), self.group.epoch)

    def in_sync_replica(self) -> Replica | None:
        """Return this node's replica in the in-sync set, unless it is damaged."""
        in_sync = [replica for replica in self.replicas if replica.id in self.group.in_sync]
        return in_sync[0] if in_sync and not in_sync[0].is_damaged else None

    def candidate_index(self) -> int:
        """Return the index with which this node stands for election, or -1.

        A node whose disk hangs gets -1, since it would only resign again.
        """
        replica = self.in_sync_replica()
        return -1 if replica is None or self._is_disk_suspect else replica.index

    def create_replica(self) -> Replica:
        self.replicas.append(self.env.create_replica())
        return self.replicas[-1]

    def on_leader_heard(self, epoch: int, revision: int) -> None:
        """Record what a leader knows of the group, which may be ahead of this node's watch."""
        self._latest_from_leader = max(self._latest_from_leader, (epoch, revision))
        self.discard_spare_replicas()

    def propose(self, group: ReplicaGroup) -> None:
        """Try to replace the group in etcd, again and again until its revision changes."""

        def on_ended() -> None:
            if self.proposal is group:
                self._resend_at = self.env.now() + self.timing.resend_interval
                self.env.request_ticks()

        self.proposal, self._resend_at = group, None
        self._proposed_nodes.update(group.in_sync.values())
        self.env.propose(group, self.revision, on_ended)

    def propose_epoch(self, leader: str, own_replica: Replica, in_sync: dict[int, str]) -> None:
        """Propose the next epoch, with that leader."""
        group = self.group
        self.propose(
            replace(
                group,
                epoch=group.epoch + 1,
                leader=leader,
                boot_id=self.env.boot_id_of(leader),
                in_sync=in_sync,
                epoch_start=max(group.epoch_start, own_replica.highest_position()) + EPOCH_GAP,
            )
        )

    def resign(self) -> None:
        """Propose that the group has no leader, which starts an election."""
        self.propose(replace(self.group, leader="", boot_id=""))

    def suspect_disk(self, replica: Replica) -> None:
        """Make this node the worst candidate until a replica's next sync has ended."""

        def on_synced() -> None:
            self._is_disk_suspect = False

        self._is_disk_suspect = True
        replica.sync(on_synced)

    def _drop_proposal(self) -> None:
        self.proposal = self._resend_at = None
