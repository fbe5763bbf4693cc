"""The faults. Each begins with a healthy cluster, and undoes what it did before it returns."""

from tests.cluster.faults.kinds import crashes, disks, partitions
from tests.cluster.faults.kinds.steps import KINDS, NEEDS

__all__ = ["KINDS", "NEEDS", "crashes", "disks", "partitions"]
