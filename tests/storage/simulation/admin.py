"""Declares, binds, purges and deletes.

Each change waits until the broker has caught up with all clients, so that the oracle knows which
messages it comes before. A change waits neither for the disk nor for an earlier change's answer.
"""

from pika import spec

from tests.storage.simulation.node import has_requeued_all
from tests.storage.simulation.queues import DELAYED_EXCHANGE, KINDS, PARKED
from tests.storage.simulation.topology import is_stored


def _request_to_add(what, name, queue=None):
    if what == "queue":
        return KINDS[name].declaration()
    if (what, name) == ("exchange", DELAYED_EXCHANGE):
        arguments = {"x-delayed-type": "fanout"}
        return spec.Exchange.Declare(
            0, name, "x-delayed-message", durable=True, arguments=arguments
        )
    if what == "exchange":
        return spec.Exchange.Declare(exchange=name, type="fanout", durable=True)
    return spec.Queue.Bind(queue=queue, exchange=name)


def _request_to_remove(what, name, queue=None):
    if what == "queue":
        return spec.Queue.Delete(queue=name)
    if what == "exchange":
        return spec.Exchange.Delete(exchange=name)
    return spec.Queue.Unbind(queue=queue, exchange=name)


class Admin:
    def __init__(self, node, oracle):
        self._node = node
        self._oracle = oracle
        self._client = node.connect()

    def add(self, *definition):
        channel = self._ready_channel()
        moment = self._oracle.topology.add(definition)
        self._ask(channel, _request_to_add(*definition), moment, is_stored(definition))

    def remove(self, *definition):
        channel = self._ready_channel(definition[1])
        moment = self._oracle.topology.remove(definition)
        if definition[0] == "queue":
            self._oracle.empty(definition[1], moment, deleted=True)
        self._ask(channel, _request_to_remove(*definition), moment, is_stored(definition))

    def purge(self, queue):
        channel = self._ready_channel(queue)
        if queue != PARKED or PARKED in self._node.vhost.queues:
            moment = self._oracle.history.now()
            self._oracle.empty(queue, moment, deleted=False)
            self._ask(channel, spec.Queue.Purge(queue=queue), moment, KINDS[queue].durable)

    def catch_up(self, queue=None):
        self._node.run_until(
            lambda: self._node.is_caught_up() and self._can_be_emptied_now(queue),
            "the broker to catch up",
        )
        self._oracle.history.on_all_processed()

    def _ready_channel(self, queue=None):
        idle = [channel for channel in self._client.channels.values() if channel.is_answered()]
        channel = idle[0] if idle else self._client.open_channel()
        self.catch_up(queue)
        return channel

    def _can_be_emptied_now(self, name):
        """Return False while a purge or a delete would wait for requeued messages to be read."""
        queue = self._node.vhost.queues.get(name)
        if queue is None:
            return True
        may_retry = KINDS[name].retry_ms or KINDS[name].is_policy_driven
        return has_requeued_all(queue) and not (may_retry and self._node.store.space.is_critical)

    def _ask(self, channel, request, moment, stored):
        channel.call(request, lambda _: stored and self._oracle.history.promise(moment))
        self._node.run_until(self._client.is_processed, "the broker to read a socket")
        # A deletion counts as processed only once the queue has sent its last dead letters.
        self._node.run_until(lambda: not self._node.vhost.removals.in_progress, "a queue to end")
