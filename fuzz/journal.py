"""Recovery from a journal file of any bytes, or of any batches under valid checksums.

It may succeed or raise `StorageError`, but never hang, crash or take memory without bound. A
refusal must leave the journal as it was. An input's first byte holds the switches.
"""

from contextlib import closing
from dataclasses import replace
from functools import cache
from random import Random

from fuzz import traffic
from leveret.storage.catalog.database import Catalog
from leveret.storage.catalog.rows import STATE_KEY, decode_state
from leveret.storage.errors import StorageError
from leveret.storage.journal.batch import HEADER_BYTES, BatchReader, batch_header
from leveret.storage.layout import JOURNAL, file_name
from leveret.storage.store import Store
from tests.support.manual import TINY_STORAGE, ManualHost, ManualNode, ManualSocket
from tests.support.memory_disk import MemoryDisk

_RESEAL = 1  # The rest is payloads between separators, and not a file.
_SEPARATOR = b"~~~~"
_HISTORIES = 16  # The other bits choose the checkpoint that the journal follows.
_NO_CHECKPOINTS = replace(
    TINY_STORAGE,
    checkpoint_bytes=1 << 30,
    idle_checkpoint_bytes=1 << 30,
    unsynced_bytes_max=1 << 30,
)


class _History:
    """A data directory as a killed broker left it: a checkpoint, and a journal after it."""

    def __init__(self, seed):
        random = Random(seed)
        with closing(ManualNode(_NO_CHECKPOINTS)) as node:
            _make_traffic(node, random, traffic.topology(random), 30 * (seed % 4))
            node.restart()
            self.files = {name: bytes(data) for name, data in node.disk.files.items()}
            self.rows = Catalog(node.disk).load()
            self.state = decode_state(self.rows[STATE_KEY])
            self.name = file_name(JOURNAL, self.state.journal_start)
            _make_traffic(node, random, traffic.topology(random), 25)
            self.journal = bytes(node.disk.files[self.name])

    def disk_with(self, journal):
        disk = MemoryDisk()
        disk.files = {name: bytearray(data) for name, data in self.files.items()}
        disk.files[self.name] = bytearray(journal)
        Catalog(disk).commit(dict(self.rows))
        return disk

    def payloads(self):
        salt, start = self.state.salt, self.state.journal_start
        with closing(self.disk_with(self.journal)) as disk:
            reader = BatchReader(disk.open(self.name), self.name, salt, start, len(self.journal))
            return [payload for payload in reader.payloads() if payload]

    def seal(self, payloads):
        offset, batches = self.state.journal_start, []
        for payload in payloads:
            batches.append(batch_header(self.state.salt, offset, offset, [payload]) + payload)
            offset += HEADER_BYTES + len(payload)
        return b"".join(batches)


_history = cache(_History)


def seeds():
    for number in range(_HISTORIES):
        history = _history(number)
        yield bytes([number << 1]) + history.journal
        yield bytes([number << 1 | _RESEAL]) + _SEPARATOR.join(history.payloads())


def check(data):
    if not data:
        return
    history = _history((data[0] >> 1) % _HISTORIES)
    journal = history.seal(data[1:].split(_SEPARATOR)) if data[0] & _RESEAL else data[1:]
    with closing(history.disk_with(journal)) as disk:
        try:
            Store(ManualHost().scheduler, disk, TINY_STORAGE, Random(-1)).recover()
        except StorageError:
            assert disk.files[history.name] == journal, "a refused journal was changed"
            assert disk.files.keys() >= history.files.keys(), "a refusal removed a file"
        else:
            assert journal.startswith(disk.files[history.name]), "more than the tail was cut"


def _make_traffic(node, random, opening, count):
    """A connection for every few commands, since many a random one closes its channel."""
    for _ in range(1 + count // 5):
        connection = ManualSocket(node.broker).connection
        connection.feed(traffic.handshake() + opening)
        opening = b""
        for _ in range(5):
            connection.feed(traffic.command(random))
            node.host.settle()
        connection.lost()
    node.host.advance(200)
