"""Starts a consumer from its stored offset: at once, or whenever its group makes it active."""

import logging
from functools import partial
from typing import Final, final

from leveret.broker.errors import RefusalError
from leveret.broker.stream.groups import GroupMember
from leveret.broker.stream.message_reader import MessageReader
from leveret.broker.stream.start import OFFSET, Start
from leveret.broker.stream.state import StreamState
from leveret.runtime.future import Future

_RETRY_MS: Final = 500

_log: Final = logging.getLogger("leveret.stream")


async def resume_offset(stream: StreamState, name: str, former_name: str, start: int) -> int:
    """Return the offset after the stored one. If none is stored, store that `start` comes next.

    So even a consumer that ends before its first ack misses nothing. One whose offset is beyond the
    stream's end begins at the end. The offset of a `former_name` takes the place of `start`.
    """
    stored = await stream.leader.stored_offset(name)
    if stored is None:
        former = await stream.leader.stored_offset(former_name) if former_name else None
        if former is not None:
            start = await stream.seek(Start(OFFSET, former + 1))
        await stream.leader.store_offset(name, start - 1)
        return start
    return await stream.seek(Start(OFFSET, stored + 1))


@final
class SingleActiveReader(GroupMember):
    """An AMQP or STOMP consumer as a member of a group.

    It gives way only when it has settled its deliveries, so no two members work at once.
    """

    def __init__(self, reader: MessageReader, former_name: str) -> None:
        super().__init__(reader.name, priority=reader.consumer.priority)
        self._reader = reader
        self._former_name = former_name
        self._stream = reader.stream
        self._starting = Future(done=True)
        self._is_cancelled = False

    def activate(self) -> None:
        if not self._is_cancelled:
            self._starting.cancel()
            self._starting = self._stream.queue.scheduler.spawn(self._start())

    def deactivate(self) -> Future:
        self._starting.cancel()
        reader = self._reader
        if not self._is_cancelled:
            self._stream.queue.consumers.set_active(reader.consumer, is_active=False)
            reader.move_to(reader.next_offset())
        return reader.finish_tracking()

    def cancel(self) -> None:
        """Leave the group, once the deliveries are settled."""
        self._is_cancelled = True
        self.deactivate().then(partial(self._stream.leave, self))

    async def _start(self) -> None:
        stream, reader = self._stream, self._reader
        await reader.finish_tracking()  # That of its last turn, which a failover may have cut.
        while True:
            resumed = stream.queue.scheduler.spawn(
                resume_offset(stream, self.group, self._former_name, reader.next_offset())
            )
            await resumed.wait()
            failure = resumed.error
            if failure is None:
                reader.track_from(resumed.result())
                stream.queue.consumers.set_active(reader.consumer, is_active=True)
                return
            if isinstance(failure, RefusalError) and failure.cause == "limit_reached":
                _log.warning("A consumer is cancelled: %r", failure.detail)
                stream.queue.scheduler.call_soon(partial(stream.cancel, reader.consumer))
                return
            await stream.queue.scheduler.sleep(_RETRY_MS)
