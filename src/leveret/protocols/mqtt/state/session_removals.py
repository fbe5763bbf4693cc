"""Deletes what an ended replicated session leaves: its wills' records, its shares and its queues.

The end is committed first, as an expiry interval of 0, and the home queue is deleted last. So a
deposed leader deletes nothing, and the next leader finishes a removal that a failure interrupts.
"""

from typing import Final, final

from leveret.broker.events.actor import BROKER
from leveret.broker.queue.queue import Queue
from leveret.protocols.mqtt.codec.codes import unavailable
from leveret.protocols.mqtt.state.context import StateContext
from leveret.protocols.mqtt.state.session import MqttSession
from leveret.protocols.mqtt.state.shares import SharedSubscriptions
from leveret.protocols.mqtt.state.wills import WillStore
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Timer

_RETRY_MS: Final = 1000
_WAIT_MS: Final = 10_000


@final
class SessionRemovals:
    """The removals that are under way in one virtual host."""

    def __init__(
        self, context: StateContext, wills: WillStore, shares: SharedSubscriptions
    ) -> None:
        self._context = context
        self._wills = wills
        self._shares = shares
        self._by_client_id: dict[str, Future[bool]] = {}

    def begin(self, session: MqttSession) -> None:
        session.record.expiry_seconds = 0
        session.save()
        removal = self._context.scheduler.spawn(self._remove(session))
        self._by_client_id[session.client_id] = removal

        def forget() -> None:
            if self._by_client_id.get(session.client_id) is removal:
                del self._by_client_id[session.client_id]

        removal.then(forget)

    async def wait_for(self, client_id: str) -> None:
        """Wait until a client's earlier session is gone, or refuse if that fails or takes long."""
        removal, scheduler = self._by_client_id.get(client_id), self._context.scheduler
        if removal is None:
            return
        ended = Future()
        timer = Timer(scheduler, ended.resolve)
        timer.set(scheduler.now_ms + _WAIT_MS)
        removal.then(timer.close)
        removal.then(ended.resolve)
        await ended
        if not removal.done or not removal.result():
            raise unavailable("the client's earlier session could not be ended; connect again")

    async def _remove(self, session: MqttSession) -> bool:
        """Return False if this node has lost the session before its end was committed."""
        context, home = self._context, session.home
        assert home is not None
        others = [queue for queue in session.queues() if queue is not home]
        committed = session.tables.barrier()
        await committed.wait()
        if not context.is_running():
            return False
        if committed.error is not None and not home.deleted:
            for name in session.shared_queue_names():
                self._shares.forget(name)
            return False
        for name in session.shared_queue_names():
            self._shares.leave(name)
        self._wills.move_out(session, is_late=home.deleted)
        await context.journal.committed().wait()
        for queue in [*others, home]:
            while not queue.deleted and context.is_running():
                deletion = context.scheduler.spawn(_delete(queue))
                await deletion.wait()
                if not queue.deleted:
                    await context.scheduler.sleep(_RETRY_MS)
        return True


async def _delete(queue: Queue) -> None:
    """Try to delete a queue, whichever node leads it."""
    actor = BROKER.because("its MQTT session has ended")
    while not queue.deleted:
        removed = await queue.delete(actor, if_unused=False, if_empty=False, seal=False)
        if removed is not None:
            await (removed[1] or Future(done=True))
            return
