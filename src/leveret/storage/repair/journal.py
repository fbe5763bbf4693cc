"""Replays the journal as a start would, but goes on after damage."""

from contextlib import suppress
from dataclasses import dataclass, field

from leveret.broker.records import decode_record
from leveret.storage.catalog.rows import StateRow
from leveret.storage.disk import File
from leveret.storage.errors import DamageError
from leveret.storage.journal.batch import HEADER_BYTES, BatchReader
from leveret.storage.layout import JOURNAL, file_name
from leveret.storage.limits import MIB
from leveret.storage.recovery import Recovery
from leveret.storage.repair.definitions import Definitions, describe
from leveret.storage.repair.directory import Directory
from leveret.storage.repair.history import History
from leveret.storage.repair.report import Finding, Report, pluralize
from leveret.storage.repair.workspace import NullDisk, workspace
from leveret.storage.subqueue_keys import METADATA_SUBQUEUES

_SALT_BYTES = 8
_GUESSED_BYTES_MAX = 16 * MIB


@dataclass
class Gap:
    """A lost stretch of the journal. What it seems to hold is told, but never relied on."""

    finding: Finding
    messages: dict[int, int] = field(default_factory=dict)  # By queue id.
    definitions: list[str] = field(default_factory=list)

    def explain(self, definitions: Definitions) -> None:
        effects = self.finding.effects
        for queue_id, count in self.messages.items():
            name = definitions.queue_name(queue_id)
            effects.append(
                f"it seems to have held {pluralize(count, 'message')} for queue {name!r}"
            )
        effects.extend(f"it seems to have declared {what}" for what in self.definitions)
        effects.append("messages settled and things deleted in that stretch may come back")


class JournalSalvage:
    def __init__(
        self, directory: Directory, recovery: Recovery, report: Report, history: History | None
    ) -> None:
        self._history = history
        self._directory = directory
        self._recovery = recovery
        self._report = report
        self.gaps: list[Gap] = []

    def run(self, state: StateRow | None) -> None:
        sizes = self._directory.numbered(JOURNAL)
        first = min(sizes, default=0) if state is None else state.journal_start
        starts = sorted(start for start in sizes if start >= first)
        if state is not None and first not in sizes:
            self._lose(DamageError(file_name(JOURNAL, first), 0, "the file is missing"))
        for number, start in enumerate(starts):
            name = file_name(JOURNAL, start)
            length = starts[number + 1] - start if number + 1 < len(starts) else None
            with self._directory.open(name) as file:
                # Without the catalog, the salt is taken from the first batch, which opens with it.
                salt = state.salt if state else int.from_bytes(file.read(0, _SALT_BYTES), "big")
                reader = BatchReader(file, name, salt, start, sizes[start])
                self._replay_file(file, name, reader, length)

    def _replay_file(self, file: File, name: str, reader: BatchReader, length: int | None) -> None:
        """`length` is known if a later file vouches for it."""
        while True:
            for batch in reader.payloads():
                try:
                    self._recovery.replay(batch)
                    if self._history is not None:
                        self._history.read(batch)
                except (IndexError, OverflowError, ValueError) as error:
                    problem = f"a batch passes its checksum, but makes no sense ({error})"
                    self._lose(DamageError(name, reader.at, problem))
            if reader.at == length or (length is None and _is_unsynced_tail(reader)):
                return
            resume = reader.next_batch(reader.at)
            size = max((resume or length or 0) - reader.at, 0)
            problem = f"{size} bytes that were synced are missing or fail their checksum"
            gap = self._lose(DamageError(name, reader.at, problem))
            _guess_contents(gap, file, reader.at + HEADER_BYTES, size - HEADER_BYTES)
            if resume is None:
                return
            reader.at = resume

    def _lose(self, damage: DamageError) -> Gap:
        self._report.lost_uncounted = True
        self.gaps.append(Gap(self._report.add(damage)))
        return self.gaps[-1]


def _is_unsynced_tail(reader: BatchReader) -> bool:
    try:
        reader.check_tail()
    except DamageError:
        return False
    return True


def _guess_contents(gap: Gap, file: File, offset: int, size: int) -> None:
    payload = file.read(offset, min(max(size, 0), _GUESSED_BYTES_MAX))
    with workspace(NullDisk()) as store:
        recovery = Recovery(store)
        with suppress(Exception):  # These bytes failed their checksum, so anything may be wrong.
            recovery.replay(payload)
        with suppress(Exception):
            recovery.finish(True)
        for backlog in store.backlogs.values():
            subqueues = [
                subqueue
                for subqueue in backlog.subqueues.values()
                if subqueue.key not in METADATA_SUBQUEUES
            ]
            if count := sum(subqueue.ready for subqueue in subqueues):
                gap.messages[backlog.id] = count
        for value in recovery.definitions.values():
            with suppress(Exception):
                gap.definitions.append(describe(decode_record(value)))
