from dataclasses import dataclass
from typing import final

from mypy_extensions import i64

from leveret.storage.limits import KIB, MIB


@dataclass(frozen=True)
class BrokerLimits:
    """A `share` is what one client may still take when the broker-wide limit is reached."""

    body_bytes_max: int = 128 * MIB
    parked_bytes_max: int | None = None
    # Of one virtual host, and from one exchange. They stop a client that declares without end.
    queues_max: int = 1 << 20
    exchanges_max: int = 1 << 20
    bindings_max: int = 1 << 22
    unacked_max: int = 1 << 20
    unacked_share: int = 100
    transaction_operations_max: int = 100_000
    transaction_bytes_max: int = 64 * MIB
    transaction_bytes_share: int = 256 * KIB
    deduplication_keys_max: int = 1 << 24
    # What ordered groups may know of the messages ahead. A message takes 12 bytes of it.
    group_index_bytes: int = 128 * MIB
    group_index_bytes_share: int = 64 * KIB
    # Bodies still arriving stay in memory up to this sum. Others stream to disk.
    half_sent_memory_bytes: int = 16 * MIB
    # Past this sum of bytes that sockets have not taken, each client is sent less at a time.
    unsent_bytes: int = 16 * MIB
    # A commit or a removal beyond these takes several turns, and holds its journal batch open.
    commit_operations_per_turn: int = 4096
    commit_bytes_per_turn: int = 2 * MIB
    unbindings_per_turn: int = 1024


@final
class Budget:
    """An amount that all clients draw on."""

    def __init__(self, limit: i64) -> None:
        self.limit = limit
        self.used: i64 = 0

    def has_room(self, amount: i64) -> bool:
        return self.used + amount <= self.limit
