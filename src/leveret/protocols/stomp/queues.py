"""The queues that SEND and SUBSCRIBE declare, with RabbitMQ's names and defaults."""

import re
from base64 import urlsafe_b64encode
from hashlib import md5
from typing import Final, final

from leveret.broker.access.permissions import CONFIGURE
from leveret.broker.errors import RefusalError
from leveret.broker.queue.features.registry import known_arguments
from leveret.broker.queue.queue import Queue
from leveret.broker.session import exchange_operations, queue_operations
from leveret.broker.session.client import Client
from leveret.message.properties import SHORT_BYTES_MAX
from leveret.message.table import encode_table, to_bytes, to_text
from leveret.protocols.common.queue_access import require_readable_sources
from leveret.protocols.stomp.destinations import Destination
from leveret.protocols.stomp.errors import StompError, quoted
from leveret.protocols.stomp.head import Head, text_of

_CONSUMER_ARGUMENTS: Final = frozenset([b"x-priority", b"x-consumer-timeout"])
_QUEUE_ARGUMENTS: Final = frozenset([to_bytes(name) for name in known_arguments()]).difference(
    _CONSUMER_ARGUMENTS
)
# These are text even when they look like a number or a flag.
_NAMING_ARGUMENTS: Final = (b"x-dead-letter-exchange", b"x-dead-letter-routing-key")
_FLAGS: Final = (b"durable", b"auto-delete", b"exclusive")
_NUMBER: Final = re.compile(rb"-?[0-9]{1,18}(\.[0-9]{1,18})?")
_SUBSCRIPTION_PREFIX: Final = "stomp-subscription-"
_REMEMBERED_MAX: Final = 4096


@final
class Queues:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._declared: dict[str, int] = {}  # Their ids. As in RabbitMQ, the first use counts.
        # The subscriber's queue that the current SUBSCRIBE has created, if any.
        self._new_own: Queue | None = None

    def is_declared(self, name: str) -> bool:
        """Return whether this connection has declared /queue/NAME, and that queue still exists."""
        queue = self._client.vhost.queues.get(name)
        return queue is not None and self._declared.get(name) == queue.id

    async def declare_shared(self, name: str, head: Head) -> None:
        """Declare the queue of /queue/NAME, unless this connection has done so before."""
        if self.is_declared(name):
            return
        client = self._client
        queue = client.vhost.queues.get(name)
        arguments = _arguments(head, _QUEUE_ARGUMENTS)
        is_plain = not arguments and not any(flag in head.headers for flag in _FLAGS)
        if queue is not None and queue.stored and is_plain:
            # Whoever asks for nothing special need not repeat the arguments that it was made with.
            client.require_permission(CONFIGURE, "queue", name)
            queue.restart_idle_timer()
        else:
            # On a SEND, `persistent` is about the message.
            durable = head.flag(b"durable", True) if head.is_send else is_durable(head, True)
            exclusive = head.flag(b"exclusive", not durable)
            auto_delete = head.flag(b"auto-delete", not durable)
            try:
                queue = await self._declare(name, durable, exclusive, auto_delete, arguments)
            except RefusalError:
                # While this waited, another client may have declared it with other arguments.
                queue = client.vhost.queues.get(name)
                if queue is None or not queue.stored or not is_plain:
                    raise
                client.require_permission(CONFIGURE, "queue", name)
        await client.vhost.registry.in_effect(queue.committed)  # Or its owner may not know it yet.
        if len(self._declared) >= _REMEMBERED_MAX:
            self._declared.clear()
        self._declared[name] = queue.id

    async def bind_own(self, destination: Destination, head: Head) -> Queue:
        """Declare and bind a subscriber's queue for /topic or /exchange.

        Follow it with `keep_own` or `drop_own`.
        """
        client = self._client
        queue = await self._declare_own(destination, head)
        await client.vhost.registry.in_effect(queue.committed)
        bound = exchange_operations.bind(
            client, destination.exchange, queue.name, destination.key, b"", to_queue=True
        )
        await client.vhost.registry.in_effect(bound)
        return queue

    def keep_own(self) -> None:
        self._new_own = None

    def drop_own(self) -> None:
        """Delete the queue of a failed SUBSCRIBE, which auto-delete would never remove."""
        queue, self._new_own = self._new_own, None
        if queue is not None and not queue.vhost.context.stopping:
            is_unused = not queue.deleted and not queue.consumers.all
            if is_unused:
                queue.vhost.delete_queue(queue)

    async def _declare_own(self, destination: Destination, head: Head) -> Queue:
        durable, auto_delete = is_durable(head, False), head.flag(b"auto-delete", True)
        exclusive = head.flag(b"exclusive", False)
        name = text_of(b"x-queue-name", head.headers.get(b"x-queue-name", b""))
        if not name and durable:
            name = _durable_name(to_bytes(destination.key), head.required(b"id"))
        elif not name:
            exclusive = exclusive or not auto_delete  # Or it would fill for ever, unread.
        existing = self._client.vhost.queues.get(name)
        is_adopted = name.startswith(_SUBSCRIPTION_PREFIX)  # It tells neither exchange nor user.
        if existing is not None and is_adopted:
            require_readable_sources(self._client, existing)
        arguments = _arguments(head, _QUEUE_ARGUMENTS)
        queue = await self._declare(name, durable, exclusive, auto_delete, arguments)
        if existing is None:
            self._new_own = queue
        if queue is not existing and is_adopted:  # Another client may have declared it meanwhile.
            require_readable_sources(self._client, queue)
        return queue

    async def _declare(
        self, name: str, durable: bool, exclusive: bool, auto_delete: bool, arguments: bytes
    ) -> Queue:
        if len(to_bytes(name)) > SHORT_BYTES_MAX or "\n" in name or "\r" in name:
            raise StompError(
                "Invalid destination",
                f"{quoted(to_bytes(name))} is not one line of at most {SHORT_BYTES_MAX} bytes",
            )
        return await queue_operations.declare_queue(
            self._client,
            name,
            durable=durable,
            exclusive=exclusive,
            auto_delete=auto_delete,
            arguments=arguments,
            prefix=_SUBSCRIPTION_PREFIX,
        )


def is_durable(head: Head, default: bool) -> bool:
    """Of a SUBSCRIBE or an UNSUBSCRIBE, where `persistent` is an older word for it."""
    return head.flag(b"durable", head.flag(b"persistent", default))


def consumer_arguments(head: Head) -> bytes:
    return _arguments(head, _CONSUMER_ARGUMENTS)


def _arguments(head: Head, names: frozenset[bytes]) -> bytes:
    """The broker refuses a value of the wrong type, and says which."""
    given = [name for name in head.headers if name in names]
    return encode_table({to_text(name): _typed(name, head.headers[name]) for name in given})


def _typed(name: bytes, value: bytes) -> object:
    if name not in _NAMING_ARGUMENTS:
        if value.lower() in (b"true", b"false"):
            return value.lower() == b"true"
        if _NUMBER.fullmatch(value):
            return float(value) if b"." in value else int(value)
    return to_text(value)


def _durable_name(key: bytes, subscription_id: bytes) -> str:
    """RabbitMQ hashes this pair as an Erlang term. So an imported subscription finds its queue."""
    term = b"\x83h\x02"
    for text in (key, subscription_id):
        term += b"k" + len(text).to_bytes(2, "big") + text if text else b"j"
    digest = md5(term, usedforsecurity=False).digest()
    return _SUBSCRIPTION_PREFIX + urlsafe_b64encode(digest).decode().rstrip("=")
