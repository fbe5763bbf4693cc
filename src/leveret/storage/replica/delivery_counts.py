"""Caps the delivery counts of a whole subqueue."""

from mypy_extensions import i32

from leveret.storage.entry import DELIVERIES_MAX, DETACHED
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.replica.operations import set_deliveries


def cap_delivery_counts(subqueue: Subqueue, count_max: int) -> None:
    """Lower every count above `count_max` to it, and log that.

    Entries whose messages are in segments keep their old count, so they must not be used again.
    """
    positions = [
        entry.position
        for entry in subqueue.tail
        if entry.state != DETACHED and int(entry.delivery_count()) > count_max
    ]
    for segment in subqueue.segments():
        for slot in range(segment.counted_slots()):
            count = int(segment.deliveries(slot, 0)) & DELIVERIES_MAX
            if count > count_max and segment.flags(slot):
                positions.append(segment.first + slot)
    for position in positions:
        set_deliveries(subqueue, position, i32(count_max))
