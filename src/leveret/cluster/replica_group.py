"""What etcd holds for a replicated queue."""

from msgspec import Struct
from msgspec.structs import replace

# Each epoch numbers its entries and its messages from above whatever any copy may have. So a
# position names the same message on every copy, even one that was never committed.
EPOCH_GAP = 1 << 32
# A restored etcd has forgotten the epochs since its snapshot, so this many are passed over.
EPOCHS_SKIPPED = 1 << 20


class ReplicaGroup(Struct, frozen=True):
    epoch: int
    leader: str  # Empty after it has resigned.
    boot_id: str  # The leader's. One that has restarted needs a new epoch.
    nodes: tuple[str, ...]  # Those that should have a copy.
    in_sync: dict[int, str]  # By the id of a copy: its node.
    minimum: int  # Nothing is committed on fewer nodes.
    floor: int  # The epoch's first index and position.
    size: int = 0  # How many copies an operator has asked for, if one has.
    forced_epoch: int = 0  # An operator promoted a stale copy then. No older copy is of use.

    @property
    def needs_recovery(self) -> bool:
        """Whether etcd has been restored, and nobody has found the newest copy since."""
        return not self.in_sync

    def reset_for_recovery(self) -> "ReplicaGroup":
        """This group as it must be after a restore of etcd: no leader, and no copy in sync."""
        if self.needs_recovery:
            return self
        return replace(self, epoch=self.epoch + EPOCHS_SKIPPED, leader="", boot_id="", in_sync={})


class TargetPlacement(Struct, frozen=True):
    """What a group should become."""

    nodes: tuple[str, ...]
    by_majority: bool  # Otherwise one copy is enough to commit.
    size: int = 0

    def minimum_for(self, nodes: int) -> int:
        return nodes // 2 + 1 if self.by_majority else 1
