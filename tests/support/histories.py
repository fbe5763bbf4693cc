"""Reads a history straight from the store of a broker that runs in the test's process."""

from leveret.storage.history.reading import HistoryReader
from leveret.storage.history.record import HistoryCursor


async def read_history(store, backlog):
    """Return the message, outcome and deliveries of each record, in the order of leaving."""
    log, records = store.histories.find(backlog), []
    if log is None:
        return records
    reader = HistoryReader(log, 0, log.sealed_offset)
    while (chunk := await reader.next()) is not None:
        cursor = HistoryCursor(chunk)
        while cursor.advance():
            records.append((cursor.message(store.bodies), cursor.outcome(), cursor.deliveries()))
    reader.close()
    return records
