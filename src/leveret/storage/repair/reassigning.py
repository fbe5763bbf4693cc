"""Gives backlogs to other queues, in the catalog of a store that has stopped cleanly."""

from collections.abc import Mapping

from msgspec.structs import replace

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
from leveret.storage.disk import Disk, opened
from leveret.storage.layout import SEGMENTS, file_name
from leveret.storage.segments.blocks import segment_label
from leveret.storage.store import Store


def reassign_backlogs(
    store: Store, new_ids: Mapping[int, int | None], definitions: Mapping[str, bytes | None]
) -> None:
    """Change the ids of backlogs, and some definitions, in one atomic step. None deletes either.

    A backlog whose id another takes must be among those that are deleted.
    """
    changes: Changes = {DEFINITION_PREFIX + key: value for key, value in definitions.items()}
    added: Changes = {}
    moved, deleted = list[SegmentRow](), list[SegmentRow]()
    for key, value in store.catalog.load().items():
        if not key.startswith((SUBQUEUE_PREFIX, SEGMENT_PREFIX)):
            continue
        row = decode_segment(value) if key.startswith(SEGMENT_PREFIX) else decode_subqueue(value)
        if row.queue_id not in new_ids:
            continue
        changes[key], new_id = None, new_ids[row.queue_id]
        if new_id is None:
            deleted += [row] if isinstance(row, SegmentRow) else []
        elif isinstance(row, SegmentRow):
            moved.append(replace(row, queue_id=new_id))
            added[segment_row_key(new_id, row.subqueue, row.first)] = encode(moved[-1])
        else:
            added[subqueue_row_key(new_id, row.subqueue)] = encode(replace(row, queue_id=new_id))
    store.catalog.commit(changes | added)
    # A crash from here on does no harm. A start removes unused files, and a repair mends labels.
    for row in deleted:
        store.disk.remove(file_name(SEGMENTS, row.file_id))
    for row in moved:
        _relabel(store.disk, row)


def _relabel(disk: Disk, row: SegmentRow) -> None:
    try:
        with opened(disk, file_name(SEGMENTS, row.file_id)) as file:
            file.write(0, segment_label(row.file_id, row.queue_id, row.subqueue))
    except FileNotFoundError:  # The queue reports that damage when the broker starts.
        return
