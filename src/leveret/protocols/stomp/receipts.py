"""A receipt vouches for its frame and for all that came before it on the connection.

So it follows the earlier receipts and a sync of whatever may have been stored, here or on another
node. If something of that was refused or lost, an ERROR comes in its place.
"""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError
from leveret.broker.queue.backend import RemoteConsumer
from leveret.protocols.common.reply_queue import ReplyQueue
from leveret.protocols.stomp.frames import write_receipt
from leveret.runtime.future import Future

_FEEDS_MAX: Final = 256


@final
class Receipts:
    def __init__(self, broker: Broker, replies: ReplyQueue, version: i64) -> None:
        self._journal = broker.store.journal
        self._replies = replies
        self._version = version
        self.may_have_stored = False  # On this node, since it last asked for a sync.
        self._owed = Future(True)  # All that other nodes were asked. A loss fails it for good.
        self._last_owed: Future | None = None
        self._feeds: dict[
            RemoteConsumer, None
        ] = {}  # Through which it has settled since the last receipt.

    def owe(self, pending: Future | None) -> None:
        if pending is not None and pending is not self._last_owed:
            self._last_owed, self._owed = pending, self._owed.join(pending)

    def note_loss(self, refusal: RefusalError) -> None:
        if self._owed.error is None:
            loss = Future()
            loss.fail(refusal)
            self.owe(loss)

    def note_settled(self, feed: RemoteConsumer) -> None:
        self._feeds[feed] = None
        if len(self._feeds) > _FEEDS_MAX:
            self._sync_feeds()

    def forget(self, feed: RemoteConsumer) -> None:
        """The client has been told that its subscription was cut off."""
        self._feeds.pop(feed, None)

    def send(self, receipt: bytes | None, after: Future | None) -> None:
        if receipt is not None:
            write_receipt(self.begin(after), receipt, self._version)

    def begin(self, after: Future | None) -> BytesWriter:
        """Where to write receipts."""
        if self._feeds:
            self._sync_feeds()
        if self.may_have_stored:
            self._replies.send(b"", self.sync_here())
        return self._replies.begin(self._owed if after is None else self._owed.join(after))

    async def await_other_nodes(self) -> None:
        """For a frame whose receipt cannot be put off once it has been acted on."""
        self._sync_feeds()
        await self._owed

    def sync_here(self) -> Future | None:
        if not self.may_have_stored:
            return None
        self.may_have_stored = False
        return self._journal.committed()

    def _sync_feeds(self) -> None:
        for feed in self._feeds:
            self.owe(feed.sync())
        self._feeds.clear()
