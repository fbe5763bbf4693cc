"""One channel that publishes, consumes and settles, and reports all of that to the oracle."""

from functools import partial

from pika import spec

from tests.storage.simulation.oracle import ACK, REQUEUE
from tests.storage.simulation.queues import KINDS, PARKED

PLAIN, CONFIRMING, TRANSACTIONAL = "plain", "confirming", "transactional"


class Actor:
    def __init__(self, number, client, mode, oracle, clock):
        self.number = number
        self.client = client
        self.mode = mode
        self._oracle = oracle
        self._clock = clock
        self.channel = client.open_channel()
        self.channel.on_delivery = self._receive
        self.unacked = {}  # Copies, by tag.
        self.consumers = []
        self._auto_ack_queues = []  # One for each consumer or get that may still be served.
        self._newest_seen = {}
        self._uncommitted_publishes = []
        self._uncommitted_outcomes = []
        self._closing = False
        if mode == CONFIRMING:
            self.channel.select_confirms()
        elif mode == TRANSACTIONAL:
            self.channel.call(spec.Tx.Select())

    def publish(self, message, exchange, key):
        oracle = self._oracle
        queues = oracle.topology.route(exchange, key)
        send = partial(self.channel.publish, exchange, key, message.properties(), message.body)
        if self.mode == TRANSACTIONAL:
            routed = {name: oracle.topology.deletions[name] for name in queues}
            self._uncommitted_publishes.append((message, routed))
            send()
        else:
            moment = oracle.history.now()
            send(partial(oracle.answer_publish, oracle.publish(message, queues, moment), moment))

    def consume(self, queue, prefetch, auto_ack):
        self._declare_if_parked(queue)
        self.channel.call(spec.Basic.Qos(prefetch_count=prefetch))
        self.consumers.append((self.channel.consume(queue, auto_ack), queue if auto_ack else None))
        if auto_ack:
            self._auto_ack_queues.append(queue)

    def cancel(self):
        tag, auto_ack_queue = self.consumers.pop(0)
        self.channel.call(spec.Basic.Cancel(tag), partial(self._end_auto_ack, auto_ack_queue))

    def get(self, queue, auto_ack):
        self._declare_if_parked(queue)
        self.channel.call(spec.Basic.Get(queue=queue, no_ack=auto_ack))
        if auto_ack:  # The next answer shows that the whole message has come.
            self._auto_ack_queues.append(queue)
            self.channel.call(spec.Channel.Flow(True), partial(self._end_auto_ack, queue))

    def settle(self, tag, multiple, outcome):
        if outcome == ACK:
            self.channel.cast(spec.Basic.Ack(tag, multiple))
        else:
            self.channel.cast(spec.Basic.Nack(tag, multiple, requeue=outcome == REQUEUE))
        moment = self._oracle.history.now()
        for other_tag in [
            other_tag
            for other_tag in self.unacked
            if other_tag == tag or (multiple and other_tag < tag)
        ]:
            copy = self.unacked.pop(other_tag)
            if self.mode == TRANSACTIONAL:
                self._uncommitted_outcomes.append((other_tag, copy, outcome))
            else:
                self._oracle.settle(copy, outcome, moment)

    def commit(self):
        oracle, stores = self._oracle, False
        moment = oracle.history.now()
        moment.is_commit = True
        for message, routed in self._uncommitted_publishes:
            queues = [name for name in routed if routed[name] == oracle.topology.deletions[name]]
            stores |= any(copy.may_survive for copy in oracle.publish(message, queues, moment))
        for _, copy, outcome in self._uncommitted_outcomes:
            oracle.settle(copy, outcome, moment)
        self._uncommitted_publishes, self._uncommitted_outcomes = [], []
        self.channel.call(spec.Tx.Commit(), lambda _: oracle.history.promise(moment, stores))

    def rollback(self):
        self._undo_transaction()
        self.channel.call(spec.Tx.Rollback())

    def close(self):
        self._release_deliveries()
        self.channel.call(
            spec.Channel.Close(200, "", 0, 0), lambda _: self._auto_ack_queues.clear()
        )

    def lose_connection(self):
        self._release_deliveries()
        for queue in self._auto_ack_queues:
            self._oracle.allow_loss(queue)
        self._auto_ack_queues.clear()

    def _release_deliveries(self):
        self._closing = True
        self._undo_transaction()
        for copy in self.unacked.values():
            copy.held = False
        self.unacked = {}

    def _undo_transaction(self):
        self.unacked.update({tag: copy for tag, copy, _ in self._uncommitted_outcomes})
        self._uncommitted_publishes, self._uncommitted_outcomes = [], []

    def _declare_if_parked(self, queue):
        if queue == PARKED:
            self.channel.call(KINDS[PARKED].declaration())

    def _end_auto_ack(self, queue, _answer):
        if queue:
            self._auto_ack_queues.remove(queue)

    def _receive(self, delivery):
        if self._closing and not delivery.auto_ack:  # Another consumer may have it already.
            self._oracle.identify(delivery, self._clock.ms)
            return
        copy = self._oracle.deliver(delivery, self._clock.ms, self._newest_seen)
        if not delivery.auto_ack:
            self.unacked[delivery.tag] = copy
