from dataclasses import dataclass
from typing import Final

KIB: Final = 1 << 10
MIB: Final = 1 << 20


@dataclass(frozen=True)
class StorageLimits:
    """The sizes that shape storage. A simulation shrinks them to reach every path quickly."""

    message_memory_bytes: int = 40 * MIB
    disk_free_bytes_min: int = 50_000_000
    reserve_bytes: int = 8 * MIB
    # The journal is checkpointed at this size, and publishers wait at three times this size.
    checkpoint_bytes: int = 64 * MIB
    idle_checkpoint_bytes: int = 256 * KIB
    unsynced_bytes_max: int = 32 * MIB
    unpadded_bytes: int = 64 * KIB  # Synced in tiny pieces, before the journal is padded ahead.
    segment_bytes: int = 8 * MIB
    segment_span: int = 1 << 15
    block_bytes: int = 16 * KIB
    read_ahead_bytes: int = 512 * KIB
    dead_bytes_allowed: int = 16 * MIB
    inline_body_bytes_max: int = MIB
    catch_up_part_bytes: int = 512 * KIB
    catch_up_settles_max: int = 1 << 16  # In one step. A copy that needs more is built anew.
    timetable_rows: int = 1 << 19
    lapsed_keys_allowed: int = 256  # Stored by one queue, beyond one for each that is live.
    stale_tickets_allowed: int = 1 << 14  # Likewise, in the index of a queue's ordered groups.
