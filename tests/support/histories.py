"""Reads a history straight from the store of a broker that runs in the test's process."""

from collections import namedtuple

from leveret.storage.disk import opened
from leveret.storage.history.record import HistoryCursor
from leveret.storage.stream.chunk import verified_chunk
from leveret.storage.stream.segment import LABEL_BYTES

Record = namedtuple("Record", "offset outcome deliveries properties size body")


def read_history(store, backlog):
    """Return a backlog's records in the order of leaving. A body in a file is given as None."""
    log, records = store.histories.find(backlog), []
    for segment in log.segments if log else ():
        for chunk in _chunks_of(store.disk, segment):
            chunk.file, cursor = segment.bodies.get(chunk.first_offset), HistoryCursor(chunk)
            while cursor.advance():
                message = cursor.message(store.bodies)
                content = message.properties, message.size(), None if chunk.file else message.body
                if cursor.offset >= log.start_offset:
                    departure = cursor.offset, cursor.outcome(), cursor.deliveries()
                    records.append(Record(*departure, *content))
    return records


def _chunks_of(disk, segment):
    position = LABEL_BYTES
    while position < segment.length:
        chunk = segment.recent.get(position)
        if chunk is None:
            with opened(disk, segment.name()) as file:
                chunk = verified_chunk(file.read(position, segment.written - position), 0)
        position += chunk.size
        yield chunk
