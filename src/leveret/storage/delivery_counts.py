"""Changes to the delivery counts of a whole lane."""

from mypy_extensions import i32, i64

from leveret.storage.entry import SETTLED, Entry
from leveret.storage.lane import Lane


def cap_delivery_counts(lane: Lane, count_max: int) -> None:
    """Lower every count above `count_max` to it, and log that.

    Entries whose messages are in segments keep their old count, so they must not be used again.
    """
    positions = [
        entry.position
        for entry in lane.fresh
        if entry.state != SETTLED and int(entry.deliveries) > count_max
    ]
    for segment in [] if lane.shelf is None else lane.shelf.segments:
        for slot in range(segment.counted_slots()):
            if int(segment.deliveries(slot, 0)) > count_max and segment.mark(slot):
                positions.append(segment.first + slot)
    for position in positions:
        capped = Entry(lane, i64(position), 0, 0)
        capped.deliveries = i32(count_max)
        lane.replay_deliveries(capped.position, capped.deliveries)
        if lane.backlog.log is not None:
            lane.backlog.log.deliver(capped)
