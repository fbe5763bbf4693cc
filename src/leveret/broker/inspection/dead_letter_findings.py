"""Finds a dead-letter route that leads nowhere, before any message has taken it."""

from itertools import islice

from leveret.broker.definitions.vhost import vhost_of
from leveret.broker.inspection.findings import Finding, finding
from leveret.broker.inspection.reachability import KEYS_TRIED, Reachability
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import source_of


def dead_letter_finding(queue: Queue) -> Finding | None:
    """Return the first problem of a queue's dead-letter route, or None if it has none."""
    vhost, options = vhost_of(queue), queue.options
    exchange, own_key = options.dead_letter_exchange, options.dead_letter_routing_key
    if exchange is None:
        return None
    if exchange not in vhost.exchanges:
        return finding("dead_letter_exchange_missing", exchange=exchange)
    reach = Reachability(vhost)
    if own_key is None and exchange and not reach.may_reach_a_queue(exchange, None):
        return finding("dead_letter_exchange_unbound", exchange=exchange)
    for key in _known_keys(queue) if own_key is None else [own_key]:
        route = {"exchange": exchange or "amq.default", "routing_key": key}
        if not reach.may_reach_a_queue(exchange, key):
            return finding("dead_letter_unroutable", **route)
        # A rejected message may return to its queue, but an expired one may not.
        expires = options.message_ttl_ms is not None
        if expires and not reach.may_reach_a_queue(exchange, key, besides=queue):
            return finding("dead_letter_returns", **route)
    return None


def _known_keys(queue: Queue) -> list[str]:
    """Return the routing keys that a queue's messages are sure to arrive with."""
    if not queue.inbound_bindings:
        return [queue.name]
    keys = []
    for binding in islice(queue.inbound_bindings, KEYS_TRIED):
        kind, has_wildcard = source_of(binding).routing_type, {"*", "#"} & {*binding.key.split(".")}
        if kind == "direct" or (kind == "topic" and not has_wildcard):
            keys.append(binding.key)
    return keys
