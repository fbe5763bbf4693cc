"""What etcd holds for a replicated queue: its leader, its epoch and its in-sync replicas."""

from msgspec import Struct, field
from msgspec.structs import replace

# Each epoch numbers its entries and its messages from this far above whatever any replica may have.
# So a position names the same message on every replica, even a message that was never committed.
EPOCH_GAP = 1 << 32
# An etcd that was restored has forgotten the epochs since its backup, so this many are skipped.
EPOCHS_SKIPPED = 1 << 20


class ReplicaGroup(Struct, frozen=True):
    """The nodes that hold one queue. It is stored as JSON, and changed by compare-and-swap."""

    epoch: int  # Rises with each change of leader.
    leader: str  # Empty after the leader has resigned.
    boot_id: str  # The leader's process. A leader that has restarted needs a new epoch.
    nodes: tuple[str, ...]  # The members, each of which should have a replica.
    in_sync: dict[int, str]  # The replicas that hold every commit, from replica id to node.
    minimum: int  # Nothing is committed on fewer in-sync replicas.
    epoch_start: int = field(name="floor")  # Where this epoch's indexes and positions start.
    size: int = 0  # How many replicas an operator has asked for, or 0.
    forced_epoch: int = 0  # Of the last forced promotion. Replicas of earlier epochs are rebuilt.
    destination: str = (
        ""  # The node that the queue is moving to. See `replication/relocating_queues.py`.
    )

    @property
    def needs_recovery(self) -> bool:
        """Whether etcd has been restored, and nobody has found the newest replica since."""
        return not self.in_sync

    @property
    def has_sole_replica(self) -> bool:
        """Whether the group has one member, and is not about to have another."""
        return len(self.nodes) == self.minimum == 1 and not (
            self.destination or self.needs_recovery
        )

    def reset_for_recovery(self) -> "ReplicaGroup":
        """Return the group as it must be after a restore of etcd: no leader, and none in sync."""
        if self.needs_recovery:
            return self
        return replace(self, epoch=self.epoch + EPOCHS_SKIPPED, leader="", boot_id="", in_sync={})


class TargetPlacement(Struct, frozen=True):
    """The nodes that a group should come to have."""

    nodes: tuple[str, ...]
    by_majority: bool  # Otherwise one replica is enough to commit.
    size: int = 0  # Becomes `ReplicaGroup.size`.

    def minimum_for(self, node_count: int) -> int:
        """Return how many in-sync replicas a commit needs in a group of that size."""
        return node_count // 2 + 1 if self.by_majority else 1
