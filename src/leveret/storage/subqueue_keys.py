"""What the key of a subqueue means. Keys are stored, so none may change."""

from typing import Final

from mypy_extensions import i64

MAIN_SUBQUEUE: Final = 0  # Subqueues 0 to 255 are priorities.
OUTBOX_SUBQUEUE: Final = 256  # Dead letters that wait to be forwarded.
# In these three, an entry's deadline is when it is due.
DELAY_SUBQUEUE: Final = 1 << 32
RETRY_SUBQUEUE: Final = DELAY_SUBQUEUE + 1
WALL_CLOCK_SUBQUEUE: Final = (
    DELAY_SUBQUEUE + 5
)  # The only subqueue whose deadlines are times of day.
DELAYED_SUBQUEUES: Final = (DELAY_SUBQUEUE, RETRY_SUBQUEUE, WALL_CLOCK_SUBQUEUE)
DEDUPLICATION_SUBQUEUES: Final = (
    DELAY_SUBQUEUE + 2,
    DELAY_SUBQUEUE + 3,
)  # Records of de-duplication keys.
TARGET_NAMES_SUBQUEUE: Final = (
    DELAY_SUBQUEUE + 4
)  # Records of which queue each target subqueue is for.
METADATA_SUBQUEUES: Final = (
    *DEDUPLICATION_SUBQUEUES,
    TARGET_NAMES_SUBQUEUE,
)  # These hold no messages.
FIRST_DUE_RETRY_SUBQUEUE: Final = (
    DELAY_SUBQUEUE + 256
)  # Plus the priority: messages whose retry is due.
FIRST_PARKING_SUBQUEUE: Final = 1 << 56  # Those of the parking queue start here.

# A target subqueue holds routed messages for one other queue. The first ones have keys that earlier
# releases store but never deliver from, so that any copy can lead during an upgrade.
_FIRST_TARGET_SUBQUEUE: Final = WALL_CLOCK_SUBQUEUE + 1
_FURTHER_TARGET_SUBQUEUES: Final = 1 << 40

POSITION_BITS: Final = 53
POSITION_MASK: Final = (1 << POSITION_BITS) - 1
_SIDE_BIT: Final = 512


def is_deliverable(key: i64) -> bool:
    """Whether consumers get its messages."""
    return (
        key != OUTBOX_SUBQUEUE
        and not DELAY_SUBQUEUE <= key < FIRST_DUE_RETRY_SUBQUEUE
        and not is_target_subqueue(key)
    )


def is_target_subqueue(key: i64) -> bool:
    return (
        _FIRST_TARGET_SUBQUEUE <= key < FIRST_DUE_RETRY_SUBQUEUE
        or _FURTHER_TARGET_SUBQUEUES <= key < FIRST_PARKING_SUBQUEUE
    )


def target_subqueue_key(number: i64) -> i64:
    key = _FIRST_TARGET_SUBQUEUE + number
    return key if key < FIRST_DUE_RETRY_SUBQUEUE else _FURTHER_TARGET_SUBQUEUES + number


def is_due_retry(key: i64) -> bool:
    return FIRST_DUE_RETRY_SUBQUEUE <= key < FIRST_DUE_RETRY_SUBQUEUE + 256


def can_pack_location(key: i64) -> bool:
    """The parking queue and a queue that a repair has made have subqueues without."""
    return (
        key <= OUTBOX_SUBQUEUE
        or DELAY_SUBQUEUE <= key < DELAY_SUBQUEUE + _SIDE_BIT
        or is_target_subqueue(key)
    )


def pack_location(key: i64, position: i64) -> i64:
    """A subqueue and a position in 63 bits."""
    if key >= DELAY_SUBQUEUE:
        key += _SIDE_BIT - DELAY_SUBQUEUE
    return (key << POSITION_BITS) | position


def subqueue_key_of(place: i64) -> i64:
    key = place >> POSITION_BITS
    if key >= _SIDE_BIT:
        key += DELAY_SUBQUEUE - _SIDE_BIT
    return key
