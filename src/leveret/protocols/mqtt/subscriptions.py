"""A connected client's subscriptions, as queues, bindings and consumers.

On a single node none of these coroutines waits, so each is atomic.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.access.permissions import CONFIGURE, READ, WRITE
from leveret.broker.binding import Binding
from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.session import queue_operations
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import Subscription
from leveret.message.table import encode_table
from leveret.protocols.common.queue_access import require_readable_sources
from leveret.protocols.mqtt.codes import QUOTA_EXCEEDED, MqttError, unavailable
from leveret.protocols.mqtt.mailboxes import (
    NO_LOCAL,
    QOS_BITS,
    Mailbox,
    binding_arguments,
    options_of,
)
from leveret.protocols.mqtt.outlet import MqttOutlet
from leveret.protocols.mqtt.sessions import MqttSession, queue_name, shared_queue_name
from leveret.protocols.mqtt.topics import EXCHANGE, Filter

_SUBSCRIPTIONS_MAX: Final = 10_000
_SHARES_MAX: Final = 256
_SHARED_PREFETCH: Final = 100  # So that one slow member does not hold much of its group's work.
# A session's queues must share a journal with its packet ids, whatever a policy says.
_ON_THIS_NODE: Final = encode_table(
    {"x-queue-type": "classic", "x-queue-leader-locator": "client-local", "x-ha-policy": "none"}
)


@final
class Subscriptions:
    def __init__(self, kept: MqttSession, session: Session, outlet: MqttOutlet) -> None:
        self._kept = kept
        self._session = session
        self._client = session.client
        self._vhost = session.client.vhost
        self._broker = self._vhost.context
        self._exchange = self._vhost.exchange(EXCHANGE)
        self._outlet = outlet
        self.own: dict[int, Mailbox] = {}  # By the QoS of the queue, 0 or 1.
        self._bindings: dict[str, tuple[Mailbox, Binding]] = {}  # By key.
        self._shares: dict[bytes, Subscription] = {}  # By filter.
        self.skips_own = False  # Whether any has had the option No Local.

    async def clear(self, keeps_queues: bool) -> None:
        """Delete the queues of an earlier session."""
        for qos in (0, 1):
            name = queue_name(self._kept.client_id, qos)
            queue = self._vhost.queues.get(name)
            is_ending = queue in self._kept.realm.ending_queues
            if queue is not None and (is_ending or not keeps_queues):
                if not is_ending:
                    self._client.require_permission(CONFIGURE, "queue", name)
                    self._client.queue(name)
                await self._vhost.registry.in_effect(self._vhost.delete_queue(queue))

    async def open(self) -> None:
        """Consume the session's queues. One may also be there from imported definitions."""
        found = [self._vhost.queues.get(queue_name(self._kept.client_id, qos)) for qos in (0, 1)]
        for queue in found:
            if queue is not None and queue.id not in self._kept.record.queue_ids:
                require_readable_sources(self._client, queue)  # Whose it is, is not known.
        for qos, queue in enumerate(found):
            if queue is not None:
                await self._adopt(queue, qos)

    async def rejoin(self) -> None:
        for text, options in list(self._kept.record.shares.items()):
            try:
                await self._consume_share(text, Filter(text), options)
            except RefusalError as refusal:
                if refusal.code != ReplyCode.ACCESS_REFUSED:
                    raise
                self._log_loss(text.decode(), refusal)
                self._leave(text)

    def has(self, wanted: Filter) -> bool:
        return wanted.key in self._bindings

    async def add(self, wanted: Filter, options: int) -> None:
        qos = min(options & QOS_BITS, 1)
        earlier = self._bindings.get(wanted.key)
        if earlier is None and len(self._bindings) >= _SUBSCRIPTIONS_MAX:
            raise _too_many(_SUBSCRIPTIONS_MAX, "subscriptions")
        name = queue_name(self._kept.client_id, qos)
        self._require_rights(name, wanted.key)
        if qos not in self.own:
            arguments = _ON_THIS_NODE if self._vhost.registry.allows_remote_queues() else b""
            await self._declare(name, self._kept.is_lasting, arguments)
            await self._consume_own(self._client.queue(name), qos)
        mailbox = self.own[qos]
        binding = Binding(0, self._exchange, mailbox.queue, wanted.key, binding_arguments(options))
        await self._bind(mailbox, binding, options)
        self._note(mailbox, binding, options)
        if earlier is not None:
            earlier[0].remove(earlier[1])
            if earlier[1].identity() != binding.identity():
                await self._unbind(earlier[1])

    async def join(self, text: bytes, wanted: Filter, options: int) -> None:
        shares = self._kept.record.shares
        is_new = text not in shares
        if is_new and len(shares) >= _SHARES_MAX:
            raise _too_many(_SHARES_MAX, "shared subscriptions")
        self._require_rights(shared_queue_name(wanted), wanted.key)
        if is_new:  # First, so that the queue is not ended under it.
            self._kept.realm.join_share(shared_queue_name(wanted))
        shares[text] = options
        self._kept.save()
        try:
            await self._consume_share(text, wanted, options)
        except RefusalError:
            self._leave(text)
            raise

    def holds(self, text: bytes, unwanted: Filter) -> bool:
        return text in self._shares if unwanted.group else self.has(unwanted)

    async def remove(self, text: bytes, unwanted: Filter) -> None:
        """One that it `holds`."""
        if unwanted.group:
            self._leave(text)
            return
        mailbox, binding = self._bindings[unwanted.key]
        await self._unbind(binding)
        del self._bindings[unwanted.key]
        mailbox.remove(binding)

    def _require_rights(self, name: str, key: str) -> None:
        """All at once, so that a refusal leaves no queue behind."""
        self._client.require_permission(READ, "exchange", EXCHANGE)
        self._client.require_topic_permission(READ, self._exchange, key)
        self._client.require_permission(READ, "queue", name)
        self._client.require_permission(WRITE, "queue", name)

    async def _adopt(self, queue: Queue, qos: int) -> None:
        if queue.options.priority_max or not queue.stored:
            raise precondition_failed(f"{queue.description()} must be durable, without priorities")
        mailbox = await self._consume_own(queue, qos)
        for binding in list(queue.inbound_bindings):
            if binding.source is not self._exchange or binding.key in self._bindings:
                continue
            try:
                self._require_rights(queue.name, binding.key)
            except RefusalError as refusal:
                self._log_loss(binding.key, refusal)
                self._vhost.unbind(binding)
            else:
                options = options_of(binding, qos)
                mailbox.add(binding, options)
                self._note(mailbox, binding, options)

    async def _declare(self, name: str, lasts: bool, arguments: bytes) -> None:
        await queue_operations.declare_queue(
            self._client, name, durable=lasts, exclusive=not lasts, arguments=arguments
        )

    async def _consume_own(self, queue: Queue, qos: int) -> Mailbox:
        if not queue.is_local() or queue.pending_delete is not None:
            raise unavailable(f"{queue.description()} is on another node, or is being deleted")
        subscription = await self._consume(queue, qos, is_shared=False)
        mailbox = self.own[qos] = self._outlet.mailboxes[subscription]
        if queue.id not in self._kept.record.queue_ids:
            self._kept.record.queue_ids = [int(each.id) for each in [*self._kept.queues(), queue]]
            self._kept.save()
        return mailbox

    async def _consume_share(self, text: bytes, wanted: Filter, options: int) -> None:
        name = shared_queue_name(wanted)
        self._require_rights(name, wanted.key)
        self._stop_consuming(text)
        while text not in self._shares:
            if name not in self._vhost.queues:
                await self._declare(name, True, b"")
            queue = self._client.queue(name)
            try:
                self._shares[text] = await self._consume(queue, options & QOS_BITS, is_shared=True)
            except RefusalError:
                if not queue.deleted:  # If its last member has just left, it is declared anew.
                    raise
        mailbox = self._outlet.mailboxes[self._shares[text]]
        await self._bind(
            mailbox, Binding(0, self._exchange, mailbox.queue, wanted.key, b""), options
        )

    async def _consume(self, queue: Queue, qos: int, *, is_shared: bool) -> Subscription:
        self._session.set_prefetch(i64(_SHARED_PREFETCH) if is_shared else i64(0), False)
        subscription = await self._session.subscribe(queue.name, auto_ack=not qos)
        self._outlet.mailboxes[subscription] = Mailbox(subscription.queue, qos, is_shared)
        return subscription

    def _stop_consuming(self, text: bytes) -> None:
        subscription = self._shares.pop(text, None)
        if subscription is not None and subscription.tag is not None:
            self._session.cancel(subscription.tag)
            del self._outlet.mailboxes[subscription]

    async def _bind(self, mailbox: Mailbox, binding: Binding, options: int) -> None:
        """The mailbox knows of it first: messages may come before every node has it."""
        mailbox.add(binding, options)
        try:
            change = self._vhost.bind(self._exchange, mailbox.queue, binding.key, binding.arguments)
            await self._vhost.registry.in_effect(change)
        except RefusalError:
            mailbox.remove(binding)
            raise

    async def _unbind(self, like: Binding) -> None:
        binding = self._vhost.find_binding(
            self._exchange, like.destination, like.key, like.arguments
        )
        if binding is not None:
            await self._vhost.registry.in_effect(self._vhost.unbind(binding))

    def _note(self, mailbox: Mailbox, binding: Binding, options: int) -> None:
        self._bindings[binding.key] = mailbox, binding
        self.skips_own = self.skips_own or options & NO_LOCAL != 0

    def _leave(self, text: bytes) -> None:
        self._stop_consuming(text)
        del self._kept.record.shares[text]
        self._kept.save()
        self._kept.realm.leave_share(shared_queue_name(Filter(text)))

    def _log_loss(self, subject: str, refusal: RefusalError) -> None:
        self._broker.connection_log.warning(
            "MQTT client %r lost its subscription to %r: %r",
            self._kept.client_id,
            subject,
            refusal.detail,
        )


def _too_many(limit: i64, what: str) -> MqttError:
    return MqttError(QUOTA_EXCEEDED, f"a session may have {limit} {what}")
