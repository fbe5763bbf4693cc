"""RECEIPT frames, each of which confirms its own frame and all earlier ones on the connection.

So a receipt follows the earlier receipts, and a sync of whatever may have been stored on this node
or another. If any of that was refused or lost, an ERROR is sent in its place.
"""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError
from leveret.broker.queue.backend import BaseRemoteConsumer
from leveret.protocols.common.reply_queue import ReplyQueue
from leveret.protocols.stomp.codec.server_frames import write_receipt
from leveret.runtime.future import Future, failed

_UNSYNCED_CONSUMERS_MAX: Final = 256


@final
class Receipts:
    """Tracks what a connection's next receipt must wait for."""

    def __init__(self, broker: Broker, replies: ReplyQueue, version: i64) -> None:
        self._journal = broker.store.journal
        self._replies = replies
        self._version = version
        # Whether this node may have stored anything since the last sync.
        self.may_have_stored = False
        # Done when other nodes have committed all that they were sent. A loss fails it for good.
        self._commits = Future(done=True)
        self._last_commit: Future | None = None
        # The remote consumers whose messages the client has settled since the last receipt.
        self._unsynced_consumers: dict[BaseRemoteConsumer, None] = {}

    def add_commit(self, commit: Future | None) -> None:
        """Make all later receipts wait for `commit`."""
        if commit is not None and commit is not self._last_commit:
            self._last_commit, self._commits = commit, self._commits.join(commit)

    def on_loss(self, refusal: RefusalError) -> None:
        """Make the next receipt an ERROR."""
        if self._commits.error is None:
            self.add_commit(failed(refusal))

    def on_remote_settle(self, consumer: BaseRemoteConsumer) -> None:
        self._unsynced_consumers[consumer] = None
        if len(self._unsynced_consumers) > _UNSYNCED_CONSUMERS_MAX:
            self._sync_consumers()

    def forget(self, consumer: BaseRemoteConsumer) -> None:
        """Stop waiting for a consumer whose client has been told that it was cancelled."""
        self._unsynced_consumers.pop(consumer, None)

    def send(self, receipt: bytes | None, after: Future | None) -> None:
        if receipt is not None:
            write_receipt(self.begin(after), receipt, self._version)

    def begin(self, after: Future | None) -> BytesWriter:
        """Return the writer for receipts that must follow `after` and all that came before."""
        if self._unsynced_consumers:
            self._sync_consumers()
        if self.may_have_stored:
            self._replies.send(b"", self.sync_locally())
        return self._replies.begin(self._commits if after is None else self._commits.join(after))

    async def await_other_nodes(self) -> None:
        """Wait for other nodes before handling a frame whose receipt cannot be delayed later."""
        self._sync_consumers()
        await self._commits

    def sync_locally(self) -> Future | None:
        """Return a sync of this node's journal, or None if nothing was stored since the last."""
        if not self.may_have_stored:
            return None
        self.may_have_stored = False
        return self._journal.committed()

    def _sync_consumers(self) -> None:
        for consumer in self._unsynced_consumers:
            self.add_commit(consumer.sync())
        self._unsynced_consumers.clear()
