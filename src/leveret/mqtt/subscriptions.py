"""A connected client's subscriptions, as queues, bindings and consumers."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker import topology
from leveret.broker.access.permissions import CONFIGURE, READ, WRITE
from leveret.broker.binding import Binding
from leveret.broker.errors import Code, RefusalError, precondition_failed
from leveret.broker.queue import Queue
from leveret.broker.session import Session
from leveret.broker.subscription import Subscription
from leveret.mqtt.codes import QUOTA_EXCEEDED, MqttError
from leveret.mqtt.feeds import NO_LOCAL, QOS_BITS, Feed, binding_arguments, options_of
from leveret.mqtt.outlet import MqttOutlet
from leveret.mqtt.sessions import MqttSession, queue_name, shared_queue_name
from leveret.mqtt.topics import EXCHANGE, Filter

_SUBSCRIPTIONS_MAX: Final = 10_000
_SHARES_MAX: Final = 256
_SHARED_PREFETCH: Final = 100  # So that one slow member does not hold much of its group's work.


@final
class Subscriptions:
    def __init__(self, kept: MqttSession, session: Session, outlet: MqttOutlet) -> None:
        self._kept = kept
        self._session = session
        self._client = session.client
        self._vhost = session.client.vhost
        self._exchange = self._vhost.exchange(EXCHANGE)
        self._outlet = outlet
        self.own: dict[int, Feed] = {}  # By the QoS of the queue, 0 or 1.
        self._bindings: dict[str, tuple[Feed, Binding]] = {}  # By key.
        self._shares: dict[bytes, Subscription] = {}  # By filter.
        self.skips_own = False  # Whether any has had the option No Local.

    def open(self, keeps_queues: bool) -> None:
        """Consume what the session has. A queue may also be there from imported definitions."""
        for qos in (0, 1):
            queue = self._vhost.queues.get(queue_name(self._kept.client_id, qos))
            if queue is not None and keeps_queues:
                self._adopt(queue, qos)
            elif queue is not None:
                self._client.require(CONFIGURE, "queue", queue.name)
                self._vhost.delete_queue(self._vhost.queue(queue.name, self._client))
        for text, options in list(self._kept.record.shares.items()):
            try:
                self._consume_share(text, Filter(text), options)
            except RefusalError as refusal:
                if refusal.code != Code.ACCESS_REFUSED:
                    raise
                self._log_loss(text.decode(), refusal)
                self._leave(text)

    def add(self, wanted: Filter, options: int) -> bool:
        """False if it replaces one."""
        qos = min(options & QOS_BITS, 1)
        earlier = self._bindings.get(wanted.key)
        if earlier is None and len(self._bindings) >= _SUBSCRIPTIONS_MAX:
            raise _too_many(_SUBSCRIPTIONS_MAX, "subscriptions")
        name = queue_name(self._kept.client_id, qos)
        self._require_rights(name, wanted.key)
        feed = self.own.get(qos)
        if feed is None:
            lasts = self._kept.is_lasting
            queue = topology.declare_queue(self._client, name, lasts, not lasts, False, b"")
            feed = self._consume_own(queue, qos)
        binding = self._bind(feed.queue, wanted.key, binding_arguments(options))
        if earlier is not None:
            earlier[0].remove(earlier[1])
            if earlier[1] is not binding:
                self._vhost.removals.unbind(earlier[1])
        self._note(feed, binding, options)
        return earlier is None

    def join(self, text: bytes, wanted: Filter, options: int) -> None:
        shares = self._kept.record.shares
        if text not in shares and len(shares) >= _SHARES_MAX:
            raise _too_many(_SHARES_MAX, "shared subscriptions")
        self._consume_share(text, wanted, options)
        if text not in shares:
            self._kept.realm.join_share(shared_queue_name(wanted))
        shares[text] = options
        self._kept.save()

    def remove(self, text: bytes, unwanted: Filter) -> bool:
        """False if there was none."""
        if text in self._shares:
            self._cancel(self._shares.pop(text))
            self._leave(text)
        elif not unwanted.group and unwanted.key in self._bindings:
            feed, binding = self._bindings.pop(unwanted.key)
            feed.remove(binding)
            self._vhost.removals.unbind(binding)
        else:
            return False
        return True

    def _require_rights(self, name: str, key: str) -> None:
        """All at once, so that a refusal leaves no queue behind."""
        self._client.require(READ, "exchange", EXCHANGE)
        self._client.require_topic(READ, self._exchange, key)
        self._client.require(READ, "queue", name)
        self._client.require(WRITE, "queue", name)

    def _adopt(self, queue: Queue, qos: int) -> None:
        if queue.options.priority_max or not queue.stored:
            raise precondition_failed(f"{queue.description()} must be durable, without priorities")
        feed = self._consume_own(queue, qos)
        for binding in list(queue.inbound):
            if binding.source is not self._exchange or binding.key in self._bindings:
                continue
            try:
                self._require_rights(queue.name, binding.key)
            except RefusalError as refusal:
                self._log_loss(binding.key, refusal)
                self._vhost.removals.unbind(binding)
            else:
                self._note(feed, binding, options_of(binding, qos))

    def _consume_own(self, queue: Queue, qos: int) -> Feed:
        feed = Feed(queue, qos, False)
        self._consume(feed)
        self.own[qos] = feed
        if queue.id not in self._kept.record.queue_ids:
            self._kept.record.queue_ids = [int(each.id) for each in [*self._kept.queues(), queue]]
            self._kept.save()
        return feed

    def _consume_share(self, text: bytes, wanted: Filter, options: int) -> None:
        name = shared_queue_name(wanted)
        self._require_rights(name, wanted.key)
        queue = self._vhost.queues.get(name)
        if queue is None:
            queue = topology.declare_queue(self._client, name, True, False, False, b"")
        feed = Feed(queue, options & QOS_BITS, True)
        subscription = self._consume(feed)
        subscription.prefetch = _SHARED_PREFETCH
        feed.add(self._bind(queue, wanted.key, b""), options)
        if text in self._shares:
            self._cancel(self._shares[text])
        self._shares[text] = subscription

    def _consume(self, feed: Feed) -> Subscription:
        subscription = self._session.consume(feed.queue.name, "", not feed.plain_qos, False, b"")
        self._outlet.feeds[subscription] = feed
        return subscription

    def _cancel(self, subscription: Subscription) -> None:
        assert subscription.tag is not None
        self._session.cancel(subscription.tag)
        del self._outlet.feeds[subscription]

    def _bind(self, queue: Queue, key: str, arguments: bytes) -> Binding:
        self._vhost.bind(self._exchange, queue, key, arguments)
        binding = self._vhost.binding(self._exchange, queue, key, arguments)
        assert binding is not None
        return binding

    def _note(self, feed: Feed, binding: Binding, options: int) -> None:
        feed.add(binding, options)
        self._bindings[binding.key] = feed, binding
        self.skips_own = self.skips_own or options & NO_LOCAL != 0

    def _leave(self, text: bytes) -> None:
        del self._kept.record.shares[text]
        self._kept.save()
        self._kept.realm.leave_share(shared_queue_name(Filter(text)))

    def _log_loss(self, subject: str, refusal: RefusalError) -> None:
        self._vhost.broker.connection_log.warning(
            "MQTT client %r lost its subscription to %r: %r",
            self._kept.client_id,
            subject,
            refusal.detail,
        )


def _too_many(limit: i64, what: str) -> MqttError:
    return MqttError(QUOTA_EXCEEDED, f"a session may have {limit} {what}")
