"""What the key of a subqueue means. Keys are stored, so none may change."""

from typing import Final

from mypy_extensions import i64

MAIN_SUBQUEUE: Final = 0  # Keys 0 to 255 are priorities.
OUTBOX_SUBQUEUE: Final = 256  # Dead letters that have yet to be routed.

# In these three, an entry's deadline is when it is due.
DELAY_SUBQUEUE: Final = 1 << 32
RETRY_SUBQUEUE: Final = DELAY_SUBQUEUE + 1
WALL_CLOCK_SUBQUEUE: Final = DELAY_SUBQUEUE + 5  # Only here are deadlines times of day.
DELAYED_SUBQUEUES: Final = (DELAY_SUBQUEUE, RETRY_SUBQUEUE, WALL_CLOCK_SUBQUEUE)

# These hold the broker's own records in place of messages: de-duplication keys, the name of the
# queue that each target subqueue is for, the queue's `StoredState`, and its messages' tenants.
DEDUPLICATION_SUBQUEUES: Final = (DELAY_SUBQUEUE + 2, DELAY_SUBQUEUE + 3)
TARGET_NAMES_SUBQUEUE: Final = DELAY_SUBQUEUE + 4
STATE_SUBQUEUE: Final = (1 << 40) - 1
TENANTS_SUBQUEUE: Final = STATE_SUBQUEUE - 1
METADATA_SUBQUEUES: Final = (
    *DEDUPLICATION_SUBQUEUES,
    TARGET_NAMES_SUBQUEUE,
    STATE_SUBQUEUE,
    TENANTS_SUBQUEUE,
)

FIRST_DUE_RETRY_SUBQUEUE: Final = DELAY_SUBQUEUE + 256  # Retries that are due, by priority.
FIRST_PARKING_SUBQUEUE: Final = 1 << 56  # The parking queue has one for each origin.

# A target subqueue holds routed messages for one other queue. Its key is from one of two ranges.
_FIRST_TARGET_SUBQUEUE: Final = WALL_CLOCK_SUBQUEUE + 1
_FURTHER_TARGET_SUBQUEUES: Final = 1 << 40

# A location packs a key and a position. Keys from DELAY_SUBQUEUE on are renumbered from 512.
POSITION_BITS: Final = 53
POSITION_MASK: Final = (1 << POSITION_BITS) - 1
_PACKED_DELAY_KEY: Final = 512


def is_deliverable(key: i64) -> bool:
    """Return whether consumers are served from the subqueue with that key."""
    return (
        key != OUTBOX_SUBQUEUE
        and key not in (STATE_SUBQUEUE, TENANTS_SUBQUEUE)
        and not DELAY_SUBQUEUE <= key < FIRST_DUE_RETRY_SUBQUEUE
        and not is_target_subqueue(key)
    )


def is_target_subqueue(key: i64) -> bool:
    return (
        _FIRST_TARGET_SUBQUEUE <= key < FIRST_DUE_RETRY_SUBQUEUE
        or _FURTHER_TARGET_SUBQUEUES <= key < FIRST_PARKING_SUBQUEUE
    )


def target_subqueue_key(number: i64) -> i64:
    """Return the key of a queue's target subqueue with that number, counting from 0."""
    key = _FIRST_TARGET_SUBQUEUE + number
    return key if key < FIRST_DUE_RETRY_SUBQUEUE else _FURTHER_TARGET_SUBQUEUES + number


def is_due_retry(key: i64) -> bool:
    return FIRST_DUE_RETRY_SUBQUEUE <= key < FIRST_DUE_RETRY_SUBQUEUE + 256


def can_pack_location(key: i64) -> bool:
    """Return False for the keys that only the parking queue and a recovered queue have."""
    return (
        key <= OUTBOX_SUBQUEUE
        or DELAY_SUBQUEUE <= key < DELAY_SUBQUEUE + _PACKED_DELAY_KEY
        or is_target_subqueue(key)
        or key in (STATE_SUBQUEUE, TENANTS_SUBQUEUE)  # No location in these is ever packed.
    )


def pack_location(key: i64, position: i64) -> i64:
    """Pack a subqueue's key and a position into 63 bits."""
    if key >= DELAY_SUBQUEUE:
        key += _PACKED_DELAY_KEY - DELAY_SUBQUEUE
    return (key << POSITION_BITS) | position


def subqueue_key_of(location: i64) -> i64:
    """Return the key that `pack_location` was given."""
    key = location >> POSITION_BITS
    if key >= _PACKED_DELAY_KEY:
        key += DELAY_SUBQUEUE - _PACKED_DELAY_KEY
    return key
