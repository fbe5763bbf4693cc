"""One broker: everything that its clients share."""

from base64 import urlsafe_b64encode
from collections.abc import Callable
from random import Random
from typing import final

from msgspec.structs import replace

from leveret.broker.access.logins import Logins
from leveret.broker.access.passwords import SHA256, hash_password
from leveret.broker.access.users import ADMINISTRATOR, GUEST, Users
from leveret.broker.counts import Churn, Counts
from leveret.broker.definitions.parameters import Parameters
from leveret.broker.definitions.plugin_state import PluginState
from leveret.broker.definitions.registry import DefinitionRegistry
from leveret.broker.definitions.restore import restore_record
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.discards import Discards
from leveret.broker.errors import precondition_failed, require_name
from leveret.broker.flow_control import FlowControl
from leveret.broker.limits import BrokerLimits, Budget
from leveret.broker.options import BrokerOptions
from leveret.broker.queue.consumers import Waitlist
from leveret.broker.queue.dispatcher import Dispatcher
from leveret.broker.queue.remote import Peers
from leveret.broker.record_store import RecordStore
from leveret.broker.records import (
    ClockRecord,
    NodeRecord,
    ParameterRecord,
    PermissionRecord,
    Record,
    ReplicaRecord,
    StateRecord,
    TopicPermissionRecord,
    UserRecord,
    VhostRecord,
    decode_record,
    restore_order,
)
from leveret.broker.routing.exchange import BUILT_IN_EXCHANGE_TYPES
from leveret.broker.session.client import Client
from leveret.broker.stored_clock import StoredClock
from leveret.message.table import to_bytes
from leveret.runtime.future import Future
from leveret.runtime.rate_limited_log import RateLimitedLog
from leveret.runtime.scheduler import Procedure, Scheduler
from leveret.storage.store import Store


def require_valid_vhost(record: VhostRecord) -> None:
    require_name("vhost", record.name)
    if record.default_queue_type not in ("classic", "quorum"):
        raise precondition_failed("default_queue_type must be 'classic' or 'quorum'")


@final
class Broker:
    def __init__(
        self,
        scheduler: Scheduler,
        store: Store,
        limits: BrokerLimits,
        random: Random,
        options: BrokerOptions | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.store = store
        self.limits = limits
        self.options = options or BrokerOptions()
        self._random = random
        self.id = 0  # Of the data directory.
        self.node_record = NodeRecord(0)
        self.stopping = False
        self.pause_reason: str | None = None  # Why a node of a cluster serves no client for now.
        self.peers: Peers | None = None  # In a cluster. Set before `start`.
        self.replica_records: dict[int, list[ReplicaRecord]] = {}  # By the id of their queue.
        self.registry: DefinitionRegistry | None = None  # Set once it has joined.
        self.exchange_types = dict(BUILT_IN_EXCHANGE_TYPES)  # Plugins add theirs before `start`.
        self.vhosts: dict[str, VirtualHost] = {}
        self.clients: dict[Client, None] = {}  # Those that are connections.
        self.on_clients_changed: list[Callable[[Client], None]] = []  # One has come or gone.
        # How many connections other nodes have, by "vhost" or "user" and its name.
        self.peer_connection_counts: dict[tuple[str, str], int] = {}
        self.on_vhost_deleted: list[Callable[[VirtualHost], None]] = []
        self.record_store = RecordStore(store)
        self._clock = StoredClock(scheduler, self.record_store)
        self.unacked_budget = Budget(limits.unacked_max)
        self.dispatcher = Dispatcher(scheduler, store.memory, self.unacked_budget)
        self.flow_control = FlowControl(store, self._notify_clients_of_alarm)
        self.discards = Discards(None)
        self.churn = Churn()
        self.closed_session_counts = Counts()  # Of the sessions that have ended.
        self.unacked_budget_waitlist = Waitlist()
        self.transaction_budget = Budget(limits.transaction_bytes_max)
        self.deduplication_budget = Budget(limits.deduplication_keys_max)
        self.group_index_budget = Budget(limits.group_index_bytes)
        self.partial_body_budget = Budget(limits.half_sent_memory_bytes)
        self.output_budget = Budget(limits.unsent_bytes)
        self.connection_log = RateLimitedLog(scheduler, "leveret.connection")
        self.dead_letter_log = RateLimitedLog(scheduler, "leveret.dead_letters")
        self.hint_log = RateLimitedLog(scheduler, "leveret.hints")
        self.users = Users(self)
        self.logins = Logins(self, self.options.guest_loopback_only)
        self.parameters = Parameters(self)
        self.plugin_state = PluginState(self)

    def start(self) -> None:
        """Recover what is stored, or seed a new data directory. Blocks."""
        records = [decode_record(value) for value in self.store.recover().values()]
        for record in sorted(records, key=restore_order):
            self._restore(record)
        if not self.id:
            self._seed()
        self._clock.start()

    def begin_stopping(self) -> None:
        """Before connections are closed, so that their going deletes no auto-delete queue."""
        self.stopping = self.dispatcher.halted = True

    def stop(self) -> Future:
        """Done when everything is on disk. Protocols must take no more input."""
        self.begin_stopping()
        return self.scheduler.spawn(self._stop())

    def put_vhost(self, record: VhostRecord) -> Future:
        """Create or change a virtual host. The record's id is ignored."""
        require_valid_vhost(record)
        if record.name in self.vhosts:
            self.vhosts[record.name].require_open()
        if self.registry is not None:
            return self.registry.put(record)
        return self.apply_vhost(replace(record, id=self.store.new_id()))

    def apply_vhost(self, record: VhostRecord) -> Future:
        """On this node. One that exists keeps its id."""
        vhost = self.vhosts.get(record.name)
        if vhost is None:
            vhost = self.vhosts[record.name] = VirtualHost(self, record)
        vhost.record = replace(record, id=vhost.record.id)
        return self.record_store.add(vhost.record)

    def delete_vhost(self, vhost: VirtualHost) -> Future:
        """With all that is in it. It stays listed, and refuses every use, until that is done."""
        return (
            self.remove_vhost(vhost)
            if self.registry is None
            else self.registry.delete(vhost.record)
        )

    def remove_vhost(self, vhost: VirtualHost) -> Future:
        """On this node."""
        if vhost.deletion is None:
            vhost.deletion = Future()
            self.scheduler.spawn(self._delete_vhost(vhost)).then(vhost.deletion.resolve)
        return vhost.deletion

    def counts(self) -> Counts:
        """Of all sessions there have been, those of deleted virtual hosts included."""
        return _sum_counts(self.closed_session_counts, self.clients)

    def vhost_counts(self, vhost: VirtualHost) -> Counts:
        return _sum_counts(vhost.closed_session_counts, vhost.clients)

    def generate_name(self, prefix: str) -> str:
        return prefix + urlsafe_b64encode(self._random.randbytes(16)).decode().rstrip("=")

    def _restore(self, record: Record) -> None:
        if isinstance(record, ClockRecord):
            self._clock.restore(record)
        elif isinstance(record, NodeRecord):
            self.id, self.node_record = record.id, record
        elif isinstance(record, VhostRecord):
            self.vhosts[record.name] = VirtualHost(self, record)
        elif isinstance(record, UserRecord | PermissionRecord | TopicPermissionRecord):
            self.users.restore(record)
        elif isinstance(record, ParameterRecord):
            self.parameters.restore(record)
        elif isinstance(record, ReplicaRecord):
            self.replica_records.setdefault(record.queue_id, []).append(record)
        elif isinstance(record, StateRecord):
            self.plugin_state.restore(record)
        else:
            restore_record(self.vhosts[record.vhost], record)

    def _seed(self) -> None:
        options = self.options
        name, vhost = options.default_user, options.default_vhost
        if vhost not in self.vhosts:
            self.put_vhost(VhostRecord(0, vhost, "Default virtual host"))
        if name is not None and not self.users.by_name:
            # A slow hash would only slow the start: guest's password is no secret.
            is_public = name == GUEST and options.default_password == GUEST
            algorithm = SHA256 if is_public else options.hashing_algorithm
            password = to_bytes(options.default_password)
            self.users.put(
                UserRecord(0, name, hash_password(algorithm, password), algorithm, (ADMINISTRATOR,))
            )
            self.logins.cache_password(self.users.by_name[name], password)
        # After a repair, the default user may have outlived every permission.
        user = self.users.by_name.get(name or "")
        is_granted = any(other.permissions for other in self.users.by_name.values())
        if user is not None and user.has_tag(ADMINISTRATOR) and not is_granted:
            self.users.set_permission(PermissionRecord(0, user.name, vhost, ".*", ".*", ".*"))
        self.id = self.store.new_id() | 1
        self.node_record = NodeRecord(self.id)
        self.record_store.add(self.node_record)

    def _delete_vhost(self, vhost: VirtualHost) -> Procedure:
        for client in list(vhost.clients):
            client.shut_down(f"vhost '{vhost.name}' is deleted")
        yield from [client.close() for client in list(vhost.clients)]
        yield from vhost.remove_everything()
        yield from self.plugin_state.remove_vhost(vhost.name)
        self.users.remove_vhost(vhost.name)
        self.parameters.remove_vhost(vhost.name)
        del self.vhosts[vhost.name]
        for tell in self.on_vhost_deleted:
            tell(vhost)
        yield self.record_store.remove(vhost.record.id)

    def _stop(self) -> Procedure:
        yield from [client.close() for client in list(self.clients)]
        self._clock.stop()
        yield self.store.stop()

    def _notify_clients_of_alarm(self) -> None:
        for client in self.clients:
            client.call_protocol(client.on_alarm)


def _sum_counts(past: Counts, clients: dict[Client, None]) -> Counts:
    total = Counts()
    total.add(past)
    for client in clients:
        for session in client.sessions:
            total.add(session.counts)
    return total
