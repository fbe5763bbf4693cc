"""One broker: everything that its clients share."""

from base64 import urlsafe_b64encode
from random import Random
from typing import Final, final

from leveret.broker.access import Access
from leveret.broker.client import Client
from leveret.broker.consumers import Waitlist
from leveret.broker.definitions import Definitions
from leveret.broker.discards import Discards
from leveret.broker.dispatcher import Dispatcher
from leveret.broker.gate import Gate
from leveret.broker.limits import BrokerLimits, Budget
from leveret.broker.records import BindingRecord, decode_record
from leveret.broker.vhost import VirtualHost
from leveret.runtime.logs import LimitedLog
from leveret.runtime.pending import Pending
from leveret.runtime.scheduler import Procedure, Scheduler
from leveret.storage.store import Store

DEFAULT_VHOST: Final = "/"


@final
class Broker:
    def __init__(
        self, scheduler: Scheduler, store: Store, limits: BrokerLimits, random: Random
    ) -> None:
        self.scheduler = scheduler
        self.store = store
        self.limits = limits
        self._random = random
        self.stopping = False
        self.vhosts: dict[str, VirtualHost] = {}
        self.clients: dict[Client, None] = {}
        self.access = Access()
        self.definitions = Definitions(store)
        self.dispatcher = Dispatcher(scheduler)
        self.gate = Gate(store, self._tell_clients_of_alarm)
        self.discards = Discards(None)
        self.unacked = Budget(limits.unacked_max)
        self.awaiting_unacked_room = Waitlist()
        self.transactions = Budget(limits.transaction_bytes_max)
        self.half_sent = Budget(limits.half_sent_memory_bytes)
        self.unsent = Budget(limits.unsent_bytes)
        self.connection_log = LimitedLog(scheduler, "leveret.connection")
        self.dead_letter_log = LimitedLog(scheduler, "leveret.dead_letters")
        self.hint_log = LimitedLog(scheduler, "leveret.hints")

    def start(self) -> None:
        """Recover what is stored. Blocks."""
        records = [decode_record(value) for value in self.store.recover().values()]
        self.vhosts[DEFAULT_VHOST] = VirtualHost(self, DEFAULT_VHOST)
        for record in sorted(records, key=lambda record: isinstance(record, BindingRecord)):
            self.vhosts[record.vhost].restore(record)

    def begin_stopping(self) -> None:
        """Before connections are closed, so that their going deletes no auto-delete queue."""
        self.stopping = self.dispatcher.halted = True

    def stop(self) -> Pending:
        """Done when everything is on disk. Protocols must take no more input."""
        self.begin_stopping()
        return self.scheduler.spawn(self._stop())

    def generate_name(self, prefix: str) -> str:
        return prefix + urlsafe_b64encode(self._random.randbytes(16)).decode().rstrip("=")

    def _stop(self) -> Procedure:
        yield from [client.close() for client in list(self.clients)]
        yield self.store.stop()

    def _tell_clients_of_alarm(self) -> None:
        for client in self.clients:
            client.alarm_changed()
