"""Gives backlogs and logs to other queues, in the catalog of a store that has stopped cleanly."""

from collections.abc import Mapping

from msgspec.structs import replace

from leveret.storage.catalog import stream_rows
from leveret.storage.catalog.database import Changes
from leveret.storage.catalog.rows import (
    DEFINITION_PREFIX,
    SEGMENT_PREFIX,
    SUBQUEUE_PREFIX,
    SegmentRow,
    decode_segment,
    decode_subqueue,
    encode,
    segment_row_key,
    subqueue_row_key,
)
from leveret.storage.catalog.stream_rows import (
    STREAM_PREFIX,
    STREAM_SEGMENT_PREFIX,
    TRACKING_PREFIX,
    decode_stream,
    decode_stream_segment,
    decode_tracking,
    stream_row_key,
    stream_segment_row_key,
    tracking_row_key,
)
from leveret.storage.disk import Disk, opened
from leveret.storage.layout import SEGMENTS, STREAMS, file_name, history_id
from leveret.storage.segments.blocks import segment_label
from leveret.storage.store import Store
from leveret.storage.stream.segment import encode_label


def reassign_backlogs(
    store: Store, new_ids: Mapping[int, int | None], definitions: Mapping[str, bytes | None]
) -> None:
    """Change the ids of backlogs, and some definitions, in one atomic step. None deletes either.

    A backlog whose id another takes must be among those that are deleted. The same goes for the
    logs of streams, which also stop being replicas. A history goes with its backlog.
    """
    changes: Changes = {DEFINITION_PREFIX + key: value for key, value in definitions.items()}
    added: Changes = {}
    rows, deleted = store.catalog.load(), list[SegmentRow]()
    histories = {
        history_id(old): None if new is None else history_id(new) for old, new in new_ids.items()
    }
    labels = _reassign_logs(rows, {**new_ids, **histories}, changes, added)
    for key, value in rows.items():
        if not key.startswith((SUBQUEUE_PREFIX, SEGMENT_PREFIX)):
            continue
        row = decode_segment(value) if key.startswith(SEGMENT_PREFIX) else decode_subqueue(value)
        if row.queue_id not in new_ids:
            continue
        changes[key], new_id = None, new_ids[row.queue_id]
        if new_id is None:
            deleted += [row] if isinstance(row, SegmentRow) else []
        elif isinstance(row, SegmentRow):
            moved = replace(row, queue_id=new_id)
            added[segment_row_key(new_id, row.subqueue, row.first)] = encode(moved)
            labels[file_name(SEGMENTS, row.file_id)] = segment_label(
                row.file_id, new_id, row.subqueue
            )
        else:
            added[subqueue_row_key(new_id, row.subqueue)] = encode(replace(row, queue_id=new_id))
    store.catalog.commit(changes | added)
    # A crash from here on does no harm. A start removes unused files, and a repair mends labels.
    for row in deleted:
        store.disk.remove(file_name(SEGMENTS, row.file_id))
    for name, label in labels.items():
        _relabel(store.disk, name, label)


def _reassign_logs(
    rows: Mapping[str, bytes], new_ids: Mapping[int, int | None], removed: Changes, added: Changes
) -> dict[str, bytes]:
    """Note the changes to the rows of logs. Return the new label of each of their files."""
    labels: dict[str, bytes] = {}
    for key, value in rows.items():
        if not key.startswith((STREAM_PREFIX, STREAM_SEGMENT_PREFIX, TRACKING_PREFIX)):
            continue
        log_id = int(key.split("/")[1], 16)
        if log_id in new_ids:
            removed[key] = None
        if (new_id := new_ids.get(log_id)) is None:
            continue
        if key.startswith(STREAM_PREFIX):
            log = replace(decode_stream(value), log_id=new_id, replica_state=b"")
            added[stream_row_key(new_id)] = stream_rows.encode(log)
        elif key.startswith(TRACKING_PREFIX):
            tracking = replace(decode_tracking(value), log_id=new_id)
            added[tracking_row_key(new_id)] = stream_rows.encode(tracking)
        else:
            segment = replace(decode_stream_segment(value), log_id=new_id)
            added[stream_segment_row_key(new_id, segment.file_id)] = stream_rows.encode(segment)
            labels[file_name(STREAMS, segment.file_id)] = encode_label(new_id, segment.file_id)
    return labels


def _relabel(disk: Disk, name: str, label: bytes) -> None:
    try:
        with opened(disk, name) as file:
            file.write(0, label)
    except FileNotFoundError:  # The queue reports that damage when the broker starts.
        return
