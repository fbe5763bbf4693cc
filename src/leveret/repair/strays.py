"""Segment files whose catalog rows are lost.

A file does not say whose it is, nor which of its messages were settled. So all that is readable
goes to one queue. The files stay as they are, and are lined up in lanes by their positions.
"""

from dataclasses import dataclass

from leveret.broker.features.order import OUTBOX_LANE
from leveret.repair.report import Report
from leveret.repair.segment_file import SegmentFile
from leveret.repair.segments import Segments
from leveret.runtime.scheduler import NEVER
from leveret.storage.backlog import Backlog
from leveret.storage.blocks import MESSAGE_AT, BlockWriter
from leveret.storage.record import read_message
from leveret.storage.segment import Segment
from leveret.storage.store import Store

_ONE_BLOCK = 1 << 40


@dataclass
class _Stray:
    segment: Segment
    address: bytes  # Of its first message: a hint at which files were one queue's.


def adopt_strays(
    backlog: Backlog, sizes: dict[int, int], segments: Segments, report: Report
) -> None:
    strays: list[_Stray] = []
    for file_id, size in sizes.items():
        file = segments.read(file_id, size)
        for damage in file.damage:
            report.add(damage, "its queue is not known")
            report.lost_uncounted = True
        if file.blocks:
            stray = _describe(file, backlog.store)
            if file.damage:
                stray.segment = segments.rewrite(backlog.lane(0), file, stray.segment, True)
            strays.append(stray)
    runs = _line_up(strays)
    for number, run in enumerate(runs):
        lane = backlog.lane(OUTBOX_LANE + len(runs) - number)  # The highest is served first.
        for stray in run:
            lane.open_shelf().adopt(stray.segment)
        lane.next_position = lane.delivered_until = _end(run)


def _describe(file: SegmentFile, store: Store) -> _Stray:
    first = next(file.records())
    segment = Segment(first.position, file.id)
    address = read_message(first.block, first.at + MESSAGE_AT, store.bodies).address
    for start, stop in file.blocks:
        # Encoding a block again gives the same bytes, and tells the segment what is where.
        writer = BlockWriter(file.id, start, _ONE_BLOCK)
        for records in file.records_in(start, stop):
            writer.copy(records)
            slot = records.position - segment.first
            message = read_message(records.block, records.at + MESSAGE_AT, store.bodies)
            segment.add(slot, True, NEVER)
            segment.rest(slot, NEVER, message.size())
            if message.file is not None:
                segment.bodies[slot] = message.file
        writer.finish()
        segment.extend_file(writer, store.limits.block_bytes)
    segment.seal()
    segment.catalogued = True
    return _Stray(segment, address)


def _line_up(strays: list[_Stray]) -> list[list[_Stray]]:
    """Into runs in which positions only rise."""
    runs: list[list[_Stray]] = []
    for stray in sorted(strays, key=lambda stray: stray.segment.first):
        fitting = [run for run in runs if _end(run) <= stray.segment.first]
        if fitting:
            best = max(fitting, key=lambda run: (run[-1].address == stray.address, _end(run)))
            best.append(stray)
        else:
            runs.append([stray])
    return runs


def _end(run: list[_Stray]) -> int:
    return run[-1].segment.first + run[-1].segment.span
