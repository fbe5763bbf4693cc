"""MQTT's state for each virtual host: assembled, restored at a start, and dropped with the host."""

from typing import Final, final

from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import VirtualHost, vhost_of
from leveret.broker.limits import Budget
from leveret.broker.queue.queue import Queue
from leveret.protocols.mqtt.state.context import StateContext
from leveret.protocols.mqtt.state.coordinator import Coordinator
from leveret.protocols.mqtt.state.options import MqttOptions
from leveret.protocols.mqtt.state.quota import Quota
from leveret.protocols.mqtt.state.replicated_sessions import ReplicatedSessions
from leveret.protocols.mqtt.state.retained import RetainedStore
from leveret.protocols.mqtt.state.session_queues import SessionQueues
from leveret.protocols.mqtt.state.session_store import SessionStore
from leveret.protocols.mqtt.state.shares import SharedSubscriptions
from leveret.protocols.mqtt.state.wills import WillStore
from leveret.runtime.scheduler import Timer

_SWEEP_MS: Final = 1000


@final
class VhostState:
    """The stores of one virtual host."""

    def __init__(
        self,
        context: StateContext,
        retained_quota: Quota,
        expiry_seconds_max: int,
        options: MqttOptions,
    ) -> None:
        self.context = context
        self.options = options
        self.expiry_seconds_max = expiry_seconds_max
        self.retained = RetainedStore(context, retained_quota)
        self.shares = SharedSubscriptions(context)
        self.sessions = SessionStore(context, self.shares)
        self.wills = WillStore(context, self.sessions, self.retained)
        self.replicated = ReplicatedSessions(
            context, self.sessions, self.wills, self.shares, is_enabled=options.replicate_sessions
        )

    def restore(self) -> None:
        self.retained.restore()
        self.sessions.restore(self.context.tables)

    def resume(self) -> None:
        """Start the timers of what is restored, once the sessions in queues are loaded too."""
        self.replicated.replicate_restored()
        self.shares.release_unused()
        # These are read first, since a will message may outlive its session.
        sessions = self.sessions.by_client_id
        expiries = {name: session.record.expiry_seconds for name, session in sessions.items()}
        self.sessions.detach_all()
        self.wills.restore(self.context.tables, expiries)

    def close(self) -> None:
        """Free the memory and timers of a deleted virtual host. Its records went with it."""
        self.context.quota.release_all()
        self.sessions.close()
        self.wills.close()
        self.retained.close()


@final
class MqttState:
    """The state of all of a broker's virtual hosts, which share two memory budgets."""

    def __init__(
        self,
        broker: Broker,
        *,
        retained_bytes: int,
        session_bytes: int,
        expiry_seconds_max: int,
        options: MqttOptions | None = None,
    ) -> None:
        self.broker = broker
        self.options = options or MqttOptions()
        self.retained_budget = Budget(retained_bytes)
        self.session_budget = Budget(session_bytes)
        self.coordinator = Coordinator()  # A cluster replaces it before `start`.
        self.session_queues = SessionQueues(broker, self._review)
        self._expiry_seconds_max = expiry_seconds_max
        self._vhosts: dict[VirtualHost, VhostState] = {}

    def start(self) -> None:
        for vhost in self.broker.vhosts.values():
            self.of(vhost).restore()
        self.session_queues.start()
        for vhost in self.broker.vhosts.values():
            self.of(vhost).resume()
        self._close_deleted()
        self.broker.registry.placement.unreplicated_sessions = self._unreplicated_sessions

    def of(self, vhost: VirtualHost) -> VhostState:
        if vhost not in self._vhosts:
            quota = Quota(self.session_budget, "MQTT sessions and wills", "session_bytes_max")
            self._vhosts[vhost] = VhostState(
                StateContext(self.broker, vhost, self.coordinator, quota),
                Quota(self.retained_budget, "retained messages", "retained_bytes_max"),
                self._expiry_seconds_max,
                self.options,
            )
        return self._vhosts[vhost]

    def find(self, vhost_name: str) -> VhostState | None:
        vhost = self.broker.vhosts.get(vhost_name)
        return None if vhost is None else self.of(vhost)

    def _unreplicated_sessions(self) -> list[tuple[str, str]]:
        return [
            (vhost.name, client_id)
            for vhost, state in self._vhosts.items()
            for client_id in state.replicated.waiting_client_ids()
        ]

    def _review(self, queue: Queue) -> None:
        self.of(vhost_of(queue)).replicated.review(queue)

    def _close_deleted(self) -> None:
        for vhost in [vhost for vhost in self._vhosts if vhost.deletion is not None]:
            self._vhosts.pop(vhost).close()
        scheduler = self.broker.scheduler
        Timer(scheduler, self._close_deleted, steady=True).set(scheduler.now_ms + _SWEEP_MS)
