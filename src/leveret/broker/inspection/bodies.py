"""Reading a large body from its file, a piece at a time."""

from functools import partial

from leveret.broker.queue import Queue
from leveret.message.message import BodyFile
from leveret.runtime.pending import Pending
from leveret.storage.bodies import BodyReader
from leveret.storage.errors import DamageError
from leveret.storage.reader import Read


class BodyPieces:
    """Its user holds the file. Damage ends the reading, and stops the queue that it came from."""

    def __init__(self, file: BodyFile, source: Queue) -> None:
        self._reader = BodyReader(file)
        self._source = source
        self.piece = b""
        self.damage: DamageError | None = None

    def has_more(self) -> bool:
        return self._reader.remaining > 0 and self.damage is None

    def read(self) -> Pending:
        """Once that is done, `piece` is the next, or `damage` is set."""
        reader, ended, self.piece = self._reader, Pending(), b""
        use, fail = partial(self._use, ended), partial(self._fail, ended)
        store = self._source.vhost.broker.store
        store.reader.submit(Read(reader.name, [reader.next_range()], use, fail))
        return ended

    def _use(self, ended: Pending, read: list[bytes]) -> None:
        self.piece = self._reader.take(read[0])
        ended.resolve()

    def _fail(self, ended: Pending, damage: DamageError) -> None:
        self.damage = damage
        self._source.backlog.report(damage)
        ended.resolve()
