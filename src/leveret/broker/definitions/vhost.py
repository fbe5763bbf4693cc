"""A virtual host: its queues, exchanges and bindings.

A call that changes a stored definition returns what its answer must wait for.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from leveret.broker.arguments import Arguments
from leveret.broker.binding import Binding, Destination, Matcher
from leveret.broker.counts import Counts
from leveret.broker.definitions.declarations import (
    locked_queue_error,
    require_same_queue,
    require_unreserved_name,
    require_valid_flags,
    with_default_queue_type,
)
from leveret.broker.definitions.policies import Policies
from leveret.broker.definitions.removals import Removals
from leveret.broker.discards import Discards
from leveret.broker.errors import RefusalError, ReplyCode, describe, no_such, precondition_failed
from leveret.broker.queue.backoff import require_ordered_bounds
from leveret.broker.queue.options import KNOWN_ARGUMENTS, QueueOptions
from leveret.broker.queue.parking import Parking
from leveret.broker.queue.queue import Queue
from leveret.broker.records import (
    BindingRecord,
    ExchangeRecord,
    QueueRecord,
    VhostRecord,
)
from leveret.broker.routing.exchange import (
    ALTERNATE_EXCHANGE_ARGUMENT,
    DELAYED_EXCHANGE_TYPE,
    Exchange,
    make_matcher,
)
from leveret.broker.routing.router import Router
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Procedure

if TYPE_CHECKING:
    from leveret.broker.broker import Broker
    from leveret.broker.session.client import Client

DELAY_QUEUE_PREFIX: Final = "amq.delayed."  # So that no queue can have the same name.

_REMOVALS_PER_TURN: Final = 256

BUILT_IN_EXCHANGES: Final = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.topic": "topic",
    "amq.headers": "headers",
    "amq.match": "headers",
}


@final
class VirtualHost:
    def __init__(self, broker: Broker, record: VhostRecord) -> None:
        self.broker = broker
        self.record = record
        self.name = name = record.name
        self.deletion: Future | None = None
        self.clients: dict[Client, None] = {}  # Those that are connections.
        self.closed_session_counts = Counts()  # Of the sessions that have ended.
        self.queues: dict[str, Queue] = {}
        self.reply_queues: dict[str, Queue] = {}  # Behind direct reply-to, and listed nowhere.
        self.exchanges = {
            built_in: Exchange(
                0,
                name,
                built_in,
                kind,
                True,
                False,
                False,
                b"",
                self.make_matcher(built_in, kind, b""),
            )
            for built_in, kind in BUILT_IN_EXCHANGES.items()
        }
        self.discards = Discards(broker.discards)
        self.router = Router(self)
        self.parking = Parking(self)
        self.removals = Removals(self)
        self.policies = Policies(self)
        self._no_options = QueueOptions(Arguments(b"", ""))

    def require_open(self) -> None:
        if self.deletion is not None:
            raise RefusalError(ReplyCode.NOT_ALLOWED, f"vhost '{self.name}' is being deleted")

    def remove_everything(self) -> Procedure:
        """Remove everything, for the deletion of the virtual host."""
        while self.queues or self.exchanges or self.removals.in_progress:
            everything: list[Destination] = [*self.queues.values(), *self.exchanges.values()]
            for count, destination in enumerate(everything, 1):
                if not destination.deleted:
                    self.removals.remove(destination)
                if count % _REMOVALS_PER_TURN == 0:
                    yield None
            yield from list(self.removals.in_progress.values())
        for operator, name in list(self.policies.by_name):
            self.policies.remove(operator, name)

    def last_removal(self) -> Future:
        """Removing what is already gone must wait for this, in case it has only just gone."""
        registry = self.broker.registry
        return self.broker.record_store.last_removal if registry is None else registry.settled()

    # Queues

    def queue(self, name: str, client: Client) -> Queue:
        queue = self.queues.get(name)
        if queue is None:
            raise no_such("queue", name, self.name)
        if queue.exclusive_owner not in (None, client) and not client.user.is_local_operator:
            raise locked_queue_error(queue)
        return queue

    def find_target(self, name: str) -> Queue | None:
        """Look up whatever a message can be routed to: a queue, a reply queue or a waiting room."""
        if not name.startswith(DELAY_QUEUE_PREFIX):
            return self.queues.get(name) or self.reply_queues.get(name)
        exchange = self.exchanges.get(name.removeprefix(DELAY_QUEUE_PREFIX))
        return None if exchange is None else exchange.delay_queue

    def declare_queue(
        self,
        name: str,
        durable: bool,
        owner: Client | None,
        auto_delete: bool,
        arguments: bytes,
        is_generated: bool = False,
    ) -> Queue:
        """Its `committed` says when it is durable."""
        self.removals.require_gone(True, name)
        self.broker.churn.queue_declared += 1
        queue = self.queues.get(name)
        if durable and owner is None and not auto_delete:
            arguments = with_default_queue_type(arguments, self.record.default_queue_type, queue)
        if queue is not None:
            require_same_queue(queue, durable, owner, auto_delete, arguments)
            queue.restart_idle_timer()
            return queue
        options = self.parse_queue_options(name, arguments)
        if options.backoff is not None:
            require_ordered_bounds(Arguments(arguments, describe("queue", name, self.name)))
        require_valid_flags(
            describe("queue", name, self.name),
            name,
            options,
            durable,
            owner is not None,
            auto_delete,
        )
        record = QueueRecord(self.broker.store.new_id(), self.name, name, auto_delete, arguments)
        if self.broker.registry is not None:
            return self.broker.registry.declare_queue(record, durable, owner, is_generated)
        queue = Queue(record.id, self, name, durable, owner, auto_delete, arguments, options)
        self.broker.churn.queue_created += 1
        if queue.stored:
            queue.committed = self.broker.record_store.add(record)
        self.add_queue(queue)
        return queue

    def declare_reply_queue(self, name: str) -> Queue:
        queue = self.add_reply_queue(
            self.broker.store.new_id(), name, self.broker.options.node_name
        )
        if self.broker.registry is not None:
            queue.committed = self.broker.registry.announce(queue)
        return queue

    def add_reply_queue(self, queue_id: int, name: str, home: str) -> Queue:
        queue = Queue(queue_id, self, name, False, None, True, b"", self._no_options)
        self.reply_queues[name], queue.owner_node = queue, home
        self.router.version += 1
        queue.start()
        return queue

    def delete_queue(
        self, queue: Queue, if_unused: bool = False, if_empty: bool = False, seals: bool = False
    ) -> Future | None:
        if if_empty and queue.ready() + queue.delayed():
            raise precondition_failed(f"{queue.description()} not empty").because("not_empty")
        if if_unused and queue.consumers.all:
            raise precondition_failed(f"{queue.description()} in use").because("in_use")
        if self.broker.registry is not None:
            return self.broker.registry.delete_queue(queue, if_empty or seals)
        return self.removals.remove(queue)

    def expire_queue(self, queue: Queue) -> None:
        """In a cluster, it is not unused while no client can have come yet."""
        broker, declared = self.broker, queue.committed
        is_early = broker.registry is None or (declared is not None and not declared.done)
        if broker.peers is not None and (is_early or broker.dispatcher.halted):
            queue.restart_idle_timer()
        else:
            self.delete_unused_queue(queue)

    def delete_unused_queue(self, queue: Queue) -> Future | None:
        """Delete a queue by auto-delete or `x-expires`. A cluster may put that off."""
        registry = self.broker.registry
        return self.delete_queue(queue) if registry is None else registry.delete_unused_queue(queue)

    # Exchanges

    def exchange(self, name: str) -> Exchange:
        exchange = self.exchanges.get(name)
        if exchange is None:
            raise no_such("exchange", name, self.name)
        return exchange

    def declare_exchange(
        self,
        name: str,
        exchange_type: str,
        durable: bool,
        auto_delete: bool,
        internal: bool,
        arguments: bytes,
    ) -> Future | None:
        record_id = self.broker.store.new_id()
        matcher = self.make_matcher(name, exchange_type, arguments)
        exchange = Exchange(
            record_id,
            self.name,
            name,
            exchange_type,
            durable,
            auto_delete,
            internal,
            arguments,
            matcher,
        )
        self.removals.require_gone(False, name)
        current = self.exchanges.get(name)
        if current is not None:
            current.require_equivalent(exchange)
            return current.committed
        require_unreserved_name("exchange", name)
        Arguments(arguments, exchange.description).warn_of_misspellings(
            (ALTERNATE_EXCHANGE_ARGUMENT,), self.broker.hint_log
        )
        if self.broker.registry is not None:
            return self.broker.registry.declare_exchange(self, exchange)
        self.add_exchange(exchange, "")
        if durable:
            exchange.committed = self.broker.record_store.add(
                ExchangeRecord(
                    record_id, self.name, name, exchange_type, auto_delete, internal, arguments
                )
            )
        return exchange.committed

    def delete_exchange(self, name: str, if_unused: bool) -> Future | None:
        exchange = self.exchanges.get(name)
        self.removals.require_gone(False, name)
        if exchange is None:
            return self.last_removal()
        room = exchange.delay_queue
        if if_unused and (exchange.bindings or (room is not None and room.unreleased())):
            raise precondition_failed(f"{exchange.description} in use").because("in_use")
        if self.broker.registry is not None:
            return self.broker.registry.delete_exchange(self, exchange, if_unused)
        return self.removals.remove(exchange)

    # Bindings

    def bind(
        self, source: Exchange, destination: Destination, key: str, arguments: bytes
    ) -> Future | None:
        binding = Binding(self.broker.store.new_id(), source, destination, key, arguments)
        current = source.bindings.get(binding.identity())
        if self.broker.registry is not None:
            if current is None:  # Its exchange may refuse it.
                source.matcher.add(binding)
                source.matcher.remove(binding)
            return self.broker.registry.bind(self, binding)
        if current is not None:
            return current.committed
        self.add_binding(binding)
        if binding.is_stored():
            to_queue = isinstance(destination, Queue)
            binding.committed = self.broker.record_store.add(
                BindingRecord(
                    binding.id, self.name, source.name, destination.name, to_queue, key, arguments
                )
            )
        return binding.committed

    def unbind(self, binding: Binding) -> Future:
        registry = self.broker.registry
        return self.removals.unbind(binding) if registry is None else registry.unbind(self, binding)

    def find_binding(
        self, source: Exchange, destination: Destination, key: str, arguments: bytes
    ) -> Binding | None:
        return source.bindings.get(Binding(0, source, destination, key, arguments).identity())

    def parse_queue_options(self, name: str, table: bytes) -> QueueOptions:
        if not table:
            return self._no_options
        arguments = Arguments(table, describe("queue", name, self.name))
        arguments.warn_of_misspellings(KNOWN_ARGUMENTS, self.broker.hint_log)
        return QueueOptions(arguments)

    def make_matcher(self, name: str, exchange_type: str, table: bytes) -> Matcher:
        arguments = Arguments(table, describe("exchange", name, self.name))
        return make_matcher(self.broker.exchange_types, exchange_type, arguments)

    def add_queue(self, queue: Queue) -> None:
        self.queues[queue.name] = queue
        if queue.exclusive_owner is not None:
            queue.exclusive_owner.exclusive_queues[queue] = None
        self.router.version += 1
        self.policies.apply_to_queue(queue)
        queue.start()

    def add_exchange(self, exchange: Exchange, home: str) -> None:
        self.exchanges[exchange.name] = exchange
        self.policies.apply_to_exchange(exchange)
        if exchange.type == DELAYED_EXCHANGE_TYPE:
            self.add_delay_queue(exchange, home)

    def add_delay_queue(self, exchange: Exchange, home: str) -> None:
        name = DELAY_QUEUE_PREFIX + exchange.name
        room = Queue(exchange.id, self, name, exchange.stored, None, False, b"", self._no_options)
        exchange.delay_queue, room.delayed_exchange, room.owner_node = (
            room,
            exchange,
            home or room.owner_node,
        )
        room.start()

    def add_binding(self, binding: Binding) -> None:
        binding.source.matcher.add(binding)
        binding.source.bindings[binding.identity()] = binding
        binding.destination.inbound_bindings[binding] = None
        self.router.version += 1
