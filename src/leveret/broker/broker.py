"""One broker: everything that its clients share."""

from base64 import urlsafe_b64encode
from collections.abc import Callable
from random import Random
from typing import final

from msgspec.structs import replace

from leveret.broker.access.logins import Logins
from leveret.broker.access.passwords import SHA256, hash_password
from leveret.broker.access.users import ADMINISTRATOR, GUEST, Users
from leveret.broker.client import Client
from leveret.broker.consumers import Waitlist
from leveret.broker.counts import Churn, Counts
from leveret.broker.definitions import Definitions
from leveret.broker.discards import Discards
from leveret.broker.dispatcher import Dispatcher
from leveret.broker.errors import precondition_failed, require_name
from leveret.broker.exchange import BUILT_IN_TYPES
from leveret.broker.gate import Gate
from leveret.broker.limits import BrokerLimits, Budget
from leveret.broker.options import BrokerOptions
from leveret.broker.parameters import Parameters
from leveret.broker.records import (
    ClockRecord,
    CopyRecord,
    NodeRecord,
    ParameterRecord,
    PermissionRecord,
    Record,
    StateRecord,
    TopicPermissionRecord,
    UserRecord,
    VhostRecord,
    decode_record,
    restore_order,
)
from leveret.broker.registry import Registry
from leveret.broker.remote import Peers
from leveret.broker.restoring import restore
from leveret.broker.state import State
from leveret.broker.stored_clock import StoredClock
from leveret.broker.vhost import VirtualHost
from leveret.message.table import to_bytes
from leveret.runtime.logs import LimitedLog
from leveret.runtime.pending import Pending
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
        self.record = NodeRecord(0)
        self.stopping = False
        self.paused: str | None = None  # Why a node of a cluster serves no client for now.
        self.peers: Peers | None = None  # In a cluster. Set before `start`.
        self.copies: dict[int, list[CopyRecord]] = {}  # By the id of their queue.
        self.registry: Registry | None = None  # Set once it has joined.
        self.exchange_types = dict(BUILT_IN_TYPES)  # Plugins add theirs before `start`.
        self.vhosts: dict[str, VirtualHost] = {}
        self.clients: dict[Client, None] = {}  # Those that are connections.
        self.on_clients_changed: list[Callable[[Client], None]] = []  # One has come or gone.
        # How many connections other nodes have, by "vhost" or "user" and its name.
        self.clients_elsewhere: dict[tuple[str, str], int] = {}
        self.on_vhost_deleted: list[Callable[[VirtualHost], None]] = []
        self.definitions = Definitions(store)
        self._clock = StoredClock(scheduler, self.definitions)
        self.unacked = Budget(limits.unacked_max)
        self.dispatcher = Dispatcher(scheduler, store.memory, self.unacked)
        self.gate = Gate(store, self._tell_clients_of_alarm)
        self.discards = Discards(None)
        self.churn = Churn()
        self.past_counts = Counts()  # Of the sessions that have ended.
        self.awaiting_unacked_room = Waitlist()
        self.transactions = Budget(limits.transaction_bytes_max)
        self.deduplication_keys = Budget(limits.deduplication_keys_max)
        self.group_index = Budget(limits.group_index_bytes)
        self.half_sent = Budget(limits.half_sent_memory_bytes)
        self.unsent = Budget(limits.unsent_bytes)
        self.connection_log = LimitedLog(scheduler, "leveret.connection")
        self.dead_letter_log = LimitedLog(scheduler, "leveret.dead_letters")
        self.hint_log = LimitedLog(scheduler, "leveret.hints")
        self.users = Users(self)
        self.logins = Logins(self, self.options.guest_loopback_only)
        self.parameters = Parameters(self)
        self.state = State(self)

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

    def stop(self) -> Pending:
        """Done when everything is on disk. Protocols must take no more input."""
        self.begin_stopping()
        return self.scheduler.spawn(self._stop())

    def put_vhost(self, record: VhostRecord) -> Pending:
        """Create or change a virtual host. The record's id is ignored."""
        require_valid_vhost(record)
        if record.name in self.vhosts:
            self.vhosts[record.name].require_open()
        if self.registry is not None:
            return self.registry.put(record)
        return self.apply_vhost(replace(record, id=self.store.new_id()))

    def apply_vhost(self, record: VhostRecord) -> Pending:
        """On this node. One that exists keeps its id."""
        vhost = self.vhosts.get(record.name)
        if vhost is None:
            vhost = self.vhosts[record.name] = VirtualHost(self, record)
        vhost.record = replace(record, id=vhost.record.id)
        return self.definitions.add(vhost.record)

    def delete_vhost(self, vhost: VirtualHost) -> Pending:
        """With all that is in it. It stays listed, and refuses every use, until that is done."""
        return (
            self.remove_vhost(vhost)
            if self.registry is None
            else self.registry.delete(vhost.record)
        )

    def remove_vhost(self, vhost: VirtualHost) -> Pending:
        """On this node."""
        if vhost.deletion is None:
            vhost.deletion = Pending()
            self.scheduler.spawn(self._delete_vhost(vhost)).then(vhost.deletion.resolve)
        return vhost.deletion

    def counts(self) -> Counts:
        """Of all sessions there have been, those of deleted virtual hosts included."""
        return _sum_counts(self.past_counts, self.clients)

    def counts_of(self, vhost: VirtualHost) -> Counts:
        return _sum_counts(vhost.past_counts, vhost.clients)

    def generate_name(self, prefix: str) -> str:
        return prefix + urlsafe_b64encode(self._random.randbytes(16)).decode().rstrip("=")

    def _restore(self, record: Record) -> None:
        if isinstance(record, ClockRecord):
            self._clock.restore(record)
        elif isinstance(record, NodeRecord):
            self.id, self.record = record.id, record
        elif isinstance(record, VhostRecord):
            self.vhosts[record.name] = VirtualHost(self, record)
        elif isinstance(record, UserRecord | PermissionRecord | TopicPermissionRecord):
            self.users.restore(record)
        elif isinstance(record, ParameterRecord):
            self.parameters.restore(record)
        elif isinstance(record, CopyRecord):
            self.copies.setdefault(record.queue_id, []).append(record)
        elif isinstance(record, StateRecord):
            self.state.restore(record)
        else:
            restore(self.vhosts[record.vhost], record)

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
            self.logins.remember(self.users.by_name[name], password)
        # After a repair, the default user may have outlived every permission.
        user = self.users.by_name.get(name or "")
        is_granted = any(other.permissions for other in self.users.by_name.values())
        if user is not None and user.has_tag(ADMINISTRATOR) and not is_granted:
            self.users.set_permission(PermissionRecord(0, user.name, vhost, ".*", ".*", ".*"))
        self.id = self.store.new_id() | 1
        self.record = NodeRecord(self.id)
        self.definitions.add(self.record)

    def _delete_vhost(self, vhost: VirtualHost) -> Procedure:
        for client in list(vhost.clients):
            client.shut_down(f"vhost '{vhost.name}' is deleted")
        yield from [client.close() for client in list(vhost.clients)]
        yield from vhost.empty()
        yield from self.state.forget_vhost(vhost.name)
        self.users.forget_vhost(vhost.name)
        self.parameters.forget_vhost(vhost.name)
        del self.vhosts[vhost.name]
        for tell in self.on_vhost_deleted:
            tell(vhost)
        yield self.definitions.remove(vhost.record.id)

    def _stop(self) -> Procedure:
        yield from [client.close() for client in list(self.clients)]
        self._clock.stop()
        yield self.store.stop()

    def _tell_clients_of_alarm(self) -> None:
        for client in self.clients:
            client.tell(client.on_alarm)


def _sum_counts(past: Counts, clients: dict[Client, None]) -> Counts:
    total = Counts()
    total.add(past)
    for client in clients:
        for session in client.sessions:
            total.add(session.counts)
    return total
