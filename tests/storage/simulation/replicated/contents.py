"""What a copy holds, read from its marks and files without the broker noticing."""

from collections import namedtuple
from functools import lru_cache

from leveret.storage.blocks import MESSAGE_AT, Records
from leveret.storage.bodies import BodyReader
from leveret.storage.entry import READY, SETTLED
from leveret.storage.record import read_message
from tests.storage.simulation.errors import require

Held = namedtuple("Held", "address properties body deadline_ms deliveries")


def read_body(disk, file):
    reader, pieces = BodyReader(file), []
    content = disk.peek(reader.name)
    while reader.remaining:
        offset, length = reader.next_range()
        pieces.append(reader.take(content[offset : offset + length]))
    return b"".join(pieces)


def contents_of(backlog, disk):
    """By lane and position."""
    contents = {}
    for key, lane in backlog.lanes.items():
        found = [
            (position, message, deadline_ms, segment.deliveries(position - segment.first, count))
            for segment in ([] if lane.shelf is None else lane.shelf.segments)
            for position, message, deadline_ms, count in _records(
                backlog.store.bodies,
                segment.file_id,
                segment.extent_offset(0),
                disk.peek(segment.name())[: segment.length],
            )
            if segment.mark(position - segment.first)
        ]
        found += [
            (entry.position, entry.message, entry.deadline_ms, entry.deliveries)
            for entry in lane.fresh
            if entry.state != SETTLED
        ]
        positions = [each[0] for each in found]
        require(positions == sorted(set(positions)), "a lane is out of order", key, positions)
        size = sum(each[1].size() for each in found)
        require(size == lane.durable_bytes, "bytes are miscounted", key, size, lane.durable_bytes)
        for position, message, deadline_ms, count in found:
            body = message.body if message.file is None else read_body(disk, message.file)
            contents[key, position] = Held(
                message.address, message.properties, body, deadline_ms, count
            )
    return contents


def check_all_ready(backlog, contents):
    for key, lane in backlog.lanes.items():
        sizes = [len(held.body) for place, held in contents.items() if place[0] == key]
        require((lane.ready, lane.ready_bytes) == (len(sizes), sum(sizes)), "wrong counts", key)


def check_weights(backlog):
    """Of a copy that does not lead, where nothing is taken."""
    for lane in backlog.lanes.values():
        entries = {id(entry): entry for entry in lane.fresh + lane.front.to_list()}
        weight = sum(entry.weight for entry in entries.values() if entry.state == READY)
        require(lane.weight == weight, "memory has leaked", lane.key, lane.weight, weight)


@lru_cache(maxsize=512)
def _records(bodies, file_id, offset, content):
    records, found = Records(file_id, offset, len(content) - offset, content[offset:]), []
    while records.advance():
        message = read_message(records.block, records.at + MESSAGE_AT, bodies)
        found.append((records.position, message, records.deadline_ms(), records.deliveries()))
    return found
