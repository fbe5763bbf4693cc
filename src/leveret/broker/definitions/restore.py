"""Making what a record describes. It was accepted once, so nothing is refused."""

from leveret.broker.binding import Binding, Matcher
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import RefusalError, describe
from leveret.broker.queue.features.expiry_exemption import restore_exemption
from leveret.broker.queue.options import usable_arguments
from leveret.broker.queue.queue import Queue
from leveret.broker.records import BindingRecord, ExchangeRecord, PolicyRecord, QueueRecord
from leveret.broker.routing.exchange import Exchange
from leveret.broker.routing.unavailable import UnavailableMatcher
from leveret.broker.session.client import Client


def restore_record(
    vhost: VirtualHost, record: PolicyRecord | QueueRecord | ExchangeRecord | BindingRecord
) -> None:
    if isinstance(record, PolicyRecord):
        vhost.policies.restore(record)
    elif isinstance(record, QueueRecord):
        restore_queue(vhost, record, True, None)
    elif isinstance(record, ExchangeRecord):
        restore_exchange(vhost, record)
    else:
        end = (vhost.queues if record.to_queue else vhost.exchanges)[record.destination]
        source = vhost.exchanges[record.source]
        restore_binding(vhost, Binding(record.id, source, end, record.key, record.arguments))


def restore_queue(
    vhost: VirtualHost, record: QueueRecord, durable: bool, owner: Client | None
) -> Queue:
    arguments = usable_arguments(record.arguments)
    options = vhost.parse_queue_options(record.name, arguments)
    queue = Queue(
        record.id, vhost, record.name, durable, owner, record.auto_delete, arguments, options
    )
    queue.owner_node = record.home or queue.owner_node
    restore_exemption(queue)
    vhost.add_queue(queue)
    return queue


def restore_exchange(vhost: VirtualHost, record: ExchangeRecord) -> Exchange:
    try:
        matcher = vhost.make_matcher(record.name, record.exchange_type, record.arguments)
    except RefusalError as refusal:
        matcher = _unavailable_matcher(vhost, record.name, refusal)
    exchange = Exchange(
        record.id,
        vhost.name,
        record.name,
        record.exchange_type,
        record.durable,
        record.auto_delete,
        record.internal,
        record.arguments,
        matcher,
    )
    vhost.add_exchange(exchange, record.home)
    return exchange


def restore_binding(vhost: VirtualHost, binding: Binding) -> None:
    try:
        vhost.add_binding(binding)
    except RefusalError as refusal:
        binding.source.matcher = _unavailable_matcher(vhost, binding.source.name, refusal)
        vhost.add_binding(binding)


def _unavailable_matcher(vhost: VirtualHost, name: str, cause: RefusalError) -> Matcher:
    problem = f"{describe('exchange', name, vhost.name)} cannot route: {cause.detail}"
    vhost.broker.hint_log.warning("%r. Enable its plugin, or delete the exchange.", problem)
    return UnavailableMatcher(problem)
