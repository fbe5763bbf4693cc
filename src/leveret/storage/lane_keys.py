"""What the key of a lane means. Keys are stored, so none may change."""

from typing import Final

from mypy_extensions import i64

MAIN_LANE: Final = 0  # Lanes 0 to 255 are priorities.
OUTBOX_LANE: Final = 256  # Dead letters that wait to be forwarded.
# In these three, an entry's deadline is when it is due.
DELAY_LANE: Final = 1 << 32
RETRY_LANE: Final = DELAY_LANE + 1
WALL_CLOCK_LANE: Final = DELAY_LANE + 5  # The only lane whose deadlines are times of day.
WAITING_LANES: Final = (DELAY_LANE, RETRY_LANE, WALL_CLOCK_LANE)
KEY_LANES: Final = (DELAY_LANE + 2, DELAY_LANE + 3)  # Records of de-duplication keys.
TARGET_NAMES_LANE: Final = DELAY_LANE + 4  # Records of which queue each target lane is for.
RECORD_LANES: Final = (*KEY_LANES, TARGET_NAMES_LANE)  # These hold no messages.
RETRIED_LANES: Final = DELAY_LANE + 256  # Plus the priority: messages whose retry is due.
ORIGIN_LANES: Final = 1 << 56  # Those of the parking queue start here.

# A target lane holds routed messages for one other queue. The first ones have keys that earlier
# releases store but never deliver from, so that any copy can lead during an upgrade.
_FIRST_TARGET_LANE: Final = WALL_CLOCK_LANE + 1
_FURTHER_TARGET_LANES: Final = 1 << 40

POSITION_BITS: Final = 53
POSITION_MASK: Final = (1 << POSITION_BITS) - 1
_SIDE_BIT: Final = 512


def is_served(key: i64) -> bool:
    """Whether consumers get its messages."""
    return key != OUTBOX_LANE and not DELAY_LANE <= key < RETRIED_LANES and not is_target_lane(key)


def is_target_lane(key: i64) -> bool:
    return _FIRST_TARGET_LANE <= key < RETRIED_LANES or _FURTHER_TARGET_LANES <= key < ORIGIN_LANES


def target_lane_key(number: i64) -> i64:
    key = _FIRST_TARGET_LANE + number
    return key if key < RETRIED_LANES else _FURTHER_TARGET_LANES + number


def is_retried(key: i64) -> bool:
    return RETRIED_LANES <= key < RETRIED_LANES + 256


def has_places(key: i64) -> bool:
    """The parking queue and a queue that a repair has made have lanes without."""
    return key <= OUTBOX_LANE or DELAY_LANE <= key < DELAY_LANE + _SIDE_BIT or is_target_lane(key)


def make_place(key: i64, position: i64) -> i64:
    """A lane and a position in 63 bits."""
    if key >= DELAY_LANE:
        key += _SIDE_BIT - DELAY_LANE
    return (key << POSITION_BITS) | position


def key_in(place: i64) -> i64:
    key = place >> POSITION_BITS
    if key >= _SIDE_BIT:
        key += DELAY_LANE - _SIDE_BIT
    return key
