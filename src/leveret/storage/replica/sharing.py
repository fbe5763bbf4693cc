"""Sends a message once, when one journal batch enqueues it in many replicated queues."""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.message.message import Message
from leveret.storage.journal.journal import Journal
from leveret.storage.message_codec import write_message
from leveret.storage.replica.operations import NOT_SHARED, SharedMessages

_SHARED_BYTES_MIN: Final = 256  # A smaller message costs about as much as its entry in a queue.


@final
class SharedMessagePool:
    """The messages that one batch enqueues more than once."""

    def __init__(self) -> None:
        self._offsets: dict[Message, int] = {}
        self._out = BytesWriter()
        self._sealed: SharedMessages | None = None

    def offset_of(self, message: Message) -> i64:
        """Return a message's offset in the pool, or NOT_SHARED if it is small or seen first.

        Most messages go to one queue, and so never enter the pool.
        """
        if len(message.body) + message.property_bytes() < _SHARED_BYTES_MIN:
            return NOT_SHARED
        offset = self._offsets.get(message)
        if offset is None:
            offset = self._offsets[message] = NOT_SHARED
        elif offset == NOT_SHARED:
            offset = self._offsets[message] = len(self._out)
            write_message(self._out, message)
        return offset

    def seal(self) -> SharedMessages:
        if self._sealed is None:
            self._sealed = SharedMessages(self._out.getvalue())
        return self._sealed


@final
class MessageSharing:
    """Gives the replicated queues that change in one batch the same pool."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._is_open = False
        self._pool: SharedMessagePool | None = None

    def pool_of_open_batch(self) -> SharedMessagePool | None:
        """Return the open batch's pool. The first queue gets None, so a lone one pays nothing."""
        if not self._is_open:
            self._is_open = True
            self._journal.when_sealed(self._close)
            return None
        if self._pool is None:
            self._pool = SharedMessagePool()
        return self._pool

    def _close(self) -> None:
        self._is_open, self._pool = False, None
