"""Reading a large body from its file, a piece at a time."""

from functools import partial

from leveret.broker.queue.queue import Queue
from leveret.message.message import BodyFile
from leveret.runtime.future import Future
from leveret.storage.bodies import BodyReader
from leveret.storage.errors import DamageError
from leveret.storage.reader import ReadRequest


class BodyChunks:
    """Its user holds the file. Damage ends the reading, and stops the queue that it came from."""

    def __init__(self, file: BodyFile, source: Queue) -> None:
        self._reader = BodyReader(file)
        self._source = source
        self.chunk = b""
        self.damage: DamageError | None = None

    def has_more(self) -> bool:
        return self._reader.remaining > 0 and self.damage is None

    def read(self) -> Future:
        """Once that is done, `piece` is the next, or `damage` is set."""
        reader, ended, self.chunk = self._reader, Future(), b""
        use, fail = partial(self._use, ended), partial(self._fail, ended)
        store = self._source.vhost.context.store
        store.reader.submit(ReadRequest(reader.name, [reader.next_range()], use, fail))
        return ended

    def _use(self, ended: Future, read: list[bytes]) -> None:
        self.chunk = self._reader.decode(read[0])
        ended.resolve()

    def _fail(self, ended: Future, damage: DamageError) -> None:
        self.damage = damage
        self._source.backlog.report_damage(damage)
        ended.resolve()
