"""Writes and removes the node's segment files."""

from random import Random
from typing import final

from mypy_extensions import i64

from leveret.storage.disk import Disk, opened
from leveret.storage.disk_space import DiskSpace
from leveret.storage.file_remover import FileRemover
from leveret.storage.layout import SEGMENTS, file_name, random_id
from leveret.storage.limits import StorageLimits
from leveret.storage.segments.blocks import BlockWriter
from leveret.storage.segments.compaction import Compaction
from leveret.storage.segments.segment import Segment


@final
class SegmentFiles:
    """The segment files of all queues on the node."""

    def __init__(
        self,
        disk: Disk,
        space: DiskSpace,
        file_remover: FileRemover,
        limits: StorageLimits,
        random: Random,
    ) -> None:
        self.disk = disk
        self._space = space
        self._file_remover = file_remover
        self._random = random
        self.limits = limits
        self.compaction = Compaction(limits, space)
        self.count: i64 = 0
        self.replaced: list[str] = []  # Rewritten files, which the next checkpoint removes.

    def new_file_id(self) -> i64:
        return random_id(self._random)

    def write(self, writer: BlockWriter) -> bool:
        """Write encoded blocks to their file. Return False if the disk is full."""
        name = file_name(SEGMENTS, writer.file_id)
        try:
            with opened(self.disk, name, create=True) as file:
                file.write(writer.offset, writer.finish())
        except OSError as error:
            self._space.handle_write_error(error)
            if not writer.offset:
                self._file_remover.remove(name)
            return False
        return True

    def replace(self, segment: Segment, written: BlockWriter) -> None:
        """Move a segment to its rewritten file. The old file stays while the catalog names it."""
        if segment.in_catalog:
            self.replaced.append(segment.name())
        else:
            self._file_remover.remove(segment.name())
        segment.replace_file(written, self.limits.block_bytes)

    def remove(self, segment: Segment) -> None:
        """Remove a segment that has no live message left."""
        self.count -= 1
        self.compaction.remove(segment)
        if segment.in_catalog:
            self._file_remover.remove_after_sync(segment.name())
        else:
            self._file_remover.remove(segment.name())
