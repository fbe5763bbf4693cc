"""Keeps a persistent session in its replicated QoS 1 queue, and serves it on that queue's leader.

Invariant: the session's records are in the `StoredState` of that queue, its *home queue*. So one
log orders them with its messages, and the session is on the queue's leader and nowhere else.

Replication's epochs are the only fence. A deposed leader, even if unaware, commits nothing, and
whatever a session does outside the node waits for a commit first: an acknowledgement, a will, or
the deletion of its queues.
"""

from functools import partial
from itertools import islice
from typing import Final, final

from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.events.actor import BROKER
from leveret.broker.queue.features.expiry_exemption import move_exemption_to_stored_state
from leveret.broker.queue.queue import Queue
from leveret.message.table import encode_table
from leveret.protocols.mqtt.codec.codes import NEVER_EXPIRES, unavailable
from leveret.protocols.mqtt.codec.topics import queue_name
from leveret.protocols.mqtt.state.context import StateContext
from leveret.protocols.mqtt.state.records import SessionTables, tables_in_queue
from leveret.protocols.mqtt.state.session import MqttSession
from leveret.protocols.mqtt.state.session_removals import SessionRemovals
from leveret.protocols.mqtt.state.session_store import SessionStore
from leveret.protocols.mqtt.state.shares import SharedSubscriptions
from leveret.protocols.mqtt.state.wills import WillStore
from leveret.runtime.future import wait_all
from leveret.storage.queue.stored_state import has_stored_state

REPLICATED_ARGUMENTS: Final = encode_table(
    {"x-queue-type": "classic", "x-queue-leader-locator": "client-local", "x-ha-policy": "majority"}
)

_DECLARE_MS: Final = 5000  # After this long, a session begins without replicas.
_POLL_MS_MIN: Final = 2
_POLL_MS_MAX: Final = 100
_RETRY_MS: Final = 1000
_CONCURRENT_MOVES_MAX: Final = 64
_RECONNECT_SECONDS: Final = 5  # No session expires sooner after its queue has been without leader.
_LEFTOVER_MS: Final = 60_000


@final
class ReplicatedSessions:
    """Moves a virtual host's sessions into their queues, and follows the leaders of those."""

    def __init__(
        self,
        context: StateContext,
        sessions: SessionStore,
        wills: WillStore,
        shares: SharedSubscriptions,
        *,
        is_enabled: bool,
    ) -> None:
        self._context = context
        self._scheduler = context.scheduler
        self._sessions = sessions
        self._wills = wills
        self._shares = shares
        self._is_enabled = is_enabled
        self._node_name = context.broker.options.node_name
        self.removals = SessionRemovals(context, wills, shares)
        sessions.remove_replicated = self.removals.begin
        self._by_home: dict[Queue, MqttSession] = {}  # Ended ones too, until their queues go.
        self._waiting: dict[MqttSession, None] = {}  # Those that should be replicated, but are not.
        self._is_moving_waiting = False

    # Following the leader

    def review(self, queue: Queue) -> None:
        """Load the session in a queue that this node serves, or drop one that it does not."""
        session = self._by_home.get(queue)
        if session is not None and (queue.deleted or not session.is_served()):
            del self._by_home[queue]
            self._drop(session, queue)
        if queue.is_local() and not queue.deleted and queue not in self._by_home:
            if has_stored_state(queue.backlog):
                self._load(queue)
            elif is_leftover(queue):
                self._scheduler.sleep(_LEFTOVER_MS).then(partial(self._delete_if_leftover, queue))

    def require_here(self, client_id: str) -> None:
        """Make the store up to date for a client id, and refuse if its session is elsewhere."""
        queue = self._home_of(client_id)
        if queue is not None and queue.stored:
            self.review(queue)
            if queue.is_replicated and not queue.is_local():
                raise unavailable("the session has just moved; connect again")

    def _load(self, queue: Queue) -> None:
        tables = tables_in_queue(queue.open_stored_state())
        keys = tables.sessions.all_keys()
        client_id = keys[0].decode() if keys else ""
        # A repair may have lost the record, or have given the queue another name.
        if self._home_of(client_id) is not queue or queue.backlog.damage is not None:
            return
        self._discard_outdated(client_id)
        self._take_over_records(client_id, tables, queue)
        self._sessions.restore(tables)
        session = self._by_home[queue] = self._sessions.by_client_id[client_id]
        session.home = queue
        self._wills.restore(tables, {client_id: session.record.expiry_seconds})
        self._replicate_queues(session)
        self._sessions.detach(session)

    def _take_over_records(self, client_id: str, tables: SessionTables, queue: Queue) -> None:
        """Convert a session's deadlines from the clock of the node that has last served it."""
        record, now_ms = tables.sessions.get(client_id.encode()), self._scheduler.now_ms
        own, clocks = self._node_name, self._scheduler.peer_clocks
        is_known = record.node == own or not clocks.is_outdated(record.node)
        ahead_ms = 0 if record.node == own else clocks.ahead_ms(record.node)

        def convert(deadline_ms: int) -> int:  # With 0, the whole interval starts again.
            return deadline_ms - ahead_ms if deadline_ms and is_known else 0

        for key, will in tables.wills.rows():
            will.message.deadline_ms = convert(will.message.deadline_ms)
            tables.wills.put(key, will)
        record.node, record.ends_ms = own, convert(record.ends_ms)
        if record.ends_ms and queue.is_replicated and record.expiry_seconds != NEVER_EXPIRES:
            grace_ms = 1000 * min(record.expiry_seconds, _RECONNECT_SECONDS)
            record.ends_ms = max(record.ends_ms, now_ms + grace_ms)
        found = [self._context.vhost.queues.get(queue_name(client_id, qos)) for qos in (0, 1)]
        record.queue_ids = [int(each.id) for each in found if each is not None and each.stored]
        tables.sessions.put(client_id.encode(), record)

    def _discard_outdated(self, client_id: str) -> None:
        """End a session of this node whose client id has a replicated one. Its queues stay."""
        session = self._sessions.get(client_id)
        if session is not None:
            session.record.queue_ids = []
            session.close_connection("its client id has another session")
            if self._sessions.get(client_id) is session:
                self._sessions.end(session)

    def _drop(self, session: MqttSession, home: Queue) -> None:
        is_current = self._sessions.get(session.client_id) is session
        if home.deleted:
            if is_current:
                self._sessions.end(session)
                session.close_connection(f"{home.description()} was deleted")
            return
        self._wills.abandon(session)
        if is_current:
            self._sessions.forget(session)
            for name in session.shared_queue_names():
                self._shares.forget(name)
            session.close_connection("its session has moved to another node; connect again")

    def _delete_if_leftover(self, queue: Queue) -> None:
        has_no_session = not queue.consumers.all and not has_stored_state(queue.backlog)
        is_served = self._context.is_running() and queue.is_local() and not queue.deleted
        if is_served and has_no_session and is_leftover(queue):
            self._context.vhost.delete_queue(queue, BROKER.because("it has no MQTT subscription"))

    # Moving a session into its queue

    def replicate_restored(self) -> None:
        """Begin to replicate the sessions in this node's plugin state. Review the queues first."""
        for session in list(self._sessions.by_client_id.values()):
            queue = self._home_of(session.client_id)
            if session.home is None and queue is not None and not queue.is_local():
                self._discard_outdated(session.client_id)  # It is from a backup.
            elif not session.is_empty():
                self._retry_later(session)

    async def replicate(self, session: MqttSession, *, may_adopt: bool) -> None:
        """Move a session into its home queue, or keep trying in the background.

        `may_adopt` allows a queue whose bindings are not known to be the session's.
        """
        if not self._should_replicate(session):
            return
        if not self._scheduler.peer_clocks.may_be_outdated():
            await self._wait_for_home(session)
            queue = self._home_of(session.client_id)
            if not self._should_replicate(session):
                return
            if queue is not None and queue.is_local() and _can_take_session(queue):
                if may_adopt or queue.id in session.record.queue_ids or is_unused(queue):
                    self._move(session, queue)
                    return
            elif not may_adopt and self.is_elsewhere(session):
                session.close_connection("its session has moved to another node; connect again")
        self._retry_later(session)

    def is_elsewhere(self, session: MqttSession) -> bool:
        """Return whether a policy has put the home queue of an empty session on another node."""
        queue = self._home_of(session.client_id)
        if queue is None or queue.is_local() or session.home is not None:
            return False
        return session.is_empty() and queue.owner_node not in ("", self._node_name)

    def waiting_client_ids(self) -> list[str]:
        """Return the clients whose sessions should be replicated, but could not be so far."""
        return [session.client_id for session in self._waiting if self._is_waiting(session)]

    def _is_waiting(self, session: MqttSession) -> bool:
        # An empty session waits for its client, and may be outdated by one on another node.
        is_used = session.disconnect is not None or not session.is_empty()
        return is_used and self._should_replicate(session)

    def _should_replicate(self, session: MqttSession) -> bool:
        if not session.is_persistent or session.home is not None:
            return False
        context, queue = self._context, self._home_of(session.client_id)
        is_wanted = self._is_enabled or (queue is not None and queue.is_replicated)
        is_current = context.is_running() and self._sessions.get(session.client_id) is session
        return is_wanted and is_current and context.coordinator.is_clustered()

    async def _wait_for_home(self, session: MqttSession) -> None:
        """Declare a home queue if there is none, and wait a while for this node to serve it."""
        context, scheduler = self._context, self._scheduler
        if self._home_of(session.client_id) is not None:
            return
        # If the session has something to lose, its queue must stay here until it has moved in.
        pinning_arguments = context.vhost.registry.placement.pinning_arguments
        arguments = REPLICATED_ARGUMENTS if session.is_empty() else pinning_arguments
        name = queue_name(session.client_id, 1)
        declaration = QueueDeclaration(name, durable=True, arguments=arguments)
        actor = BROKER.because("it holds an MQTT session")
        declared = context.vhost.get_or_create_queue(declaration, actor)
        give_up_ms, pause_ms = scheduler.now_ms + _DECLARE_MS, _POLL_MS_MIN
        while declared.error is None and scheduler.now_ms < give_up_ms:
            if declared.done and (declared.result().is_local() or self.is_elsewhere(session)):
                return
            await scheduler.sleep(pause_ms)
            pause_ms = min(pause_ms + pause_ms // 2, _POLL_MS_MAX)
        cause = str(declared.error or "its queue could not be declared in time")
        context.broker.hint_log.warning("An MQTT session has no replicas yet: %r", cause)

    def _move(self, session: MqttSession, queue: Queue) -> None:
        """Move the records in one journal batch, so that a crash leaves them in one place."""
        session.move_to(queue, tables_in_queue(queue.open_stored_state()))
        self._wills.move(session.client_id, session.tables)
        move_exemption_to_stored_state(queue)
        self._by_home[queue] = session
        self._waiting.pop(session, None)
        self._replicate_queues(session)

    def _replicate_queues(self, session: MqttSession) -> None:
        shared = [self._context.vhost.queues.get(name) for name in session.shared_queue_names()]
        for queue in [*session.queues(), *shared]:
            if queue is not None:
                self._context.coordinator.replicate_queue(queue)

    def _retry_later(self, session: MqttSession) -> None:
        if self._should_replicate(session):
            self._waiting[session] = None
            if not self._is_moving_waiting:
                self._is_moving_waiting = True
                self._scheduler.spawn(self._move_waiting())

    async def _move_waiting(self) -> None:
        """Try the waiting sessions in turn, and pause whenever some have had to wait again."""
        scheduler, has_failed = self._scheduler, True
        while self._waiting and self._context.is_running():
            if has_failed:
                await scheduler.sleep(_RETRY_MS)
            batch = list(islice(self._waiting, _CONCURRENT_MOVES_MAX))
            for session in batch:
                del self._waiting[session]
            batch = [session for session in batch if self._is_waiting(session)]
            for session in batch:  # It stays listed during its attempt, but goes to the back.
                self._waiting[session] = None
            moves = [scheduler.spawn(self.replicate(each, may_adopt=False)) for each in batch]
            await wait_all([scheduler.sleep(0), *moves])
            has_failed = any([session in self._waiting for session in batch])
        self._is_moving_waiting = False

    def _home_of(self, client_id: str) -> Queue | None:
        return self._context.vhost.queues.get(queue_name(client_id, 1))


def is_leftover(queue: Queue) -> bool:
    """Return whether a queue was declared for a replicated session, and has never been used."""
    return is_unused(queue) and queue.arguments == REPLICATED_ARGUMENTS


def is_unused(queue: Queue) -> bool:
    return not queue.inbound_bindings and not queue.ready()


def _can_take_session(queue: Queue) -> bool:
    is_usable = queue.stored and queue.pending_delete is None and queue.down_reason is None
    is_usable = is_usable and queue.stream is None
    return is_usable and not queue.options.priority_max and queue.backlog.damage is None
