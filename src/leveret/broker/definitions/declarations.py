"""The rules for declaring: which names and flags are allowed, and what a redeclare must repeat."""

from __future__ import annotations

import re
from typing import Final, final

from leveret.broker.arguments import require_same
from leveret.broker.errors import RefusalError, ReplyCode, access_refused, precondition_failed
from leveret.broker.queue.features.registry import require_same_options
from leveret.broker.queue.options import QueueOptions
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue, QueueOwner
from leveret.message.table import encode_value, join_table, split_table

RESERVED_PREFIX: Final = "amq."

_NO_TYPE: Final = (encode_value(""), encode_value("undefined"))  # RabbitMQ reads these as absent.
_GENERATED_NAME: Final = re.compile(
    r"amq\.|(amqp|mqtt|stomp)-subscription-|mqtt-shared-|shovel-.*-[0-9a-f]{24}$"
)


@final
class QueueDeclaration:
    """A request to declare a queue."""

    def __init__(
        self,
        name: str,
        *,
        durable: bool,
        exclusive_owner: QueueOwner | None = None,
        auto_delete: bool = False,
        arguments: bytes = b"",
        is_server_named: bool = False,
        ignore_limit: bool = False,
    ) -> None:
        self.name = name
        self.durable = durable
        self.exclusive_owner = exclusive_owner
        self.auto_delete = auto_delete
        self.arguments = arguments
        self.is_server_named = is_server_named  # Then no other node can want the same name.
        self.ignore_limit = ignore_limit  # Create it even if the vhost has `max-queues` already.

    def is_stored(self) -> bool:
        """Return whether the queue survives a restart, which an exclusive queue never does."""
        return self.durable and self.exclusive_owner is None

    def arguments_with_type(self, default_type: str, existing: Queue | None) -> bytes:
        """Return the arguments with the virtual host's default queue type, where that applies.

        A classic queue that is older than the default can still be redeclared as it was.
        """
        arguments, fields = self.arguments, split_table(self.arguments)
        if fields.get("x-queue-type", b"") in _NO_TYPE:
            del fields["x-queue-type"]
            arguments = join_table(fields)
        if default_type == "classic" or not self.is_stored() or self.auto_delete:
            return arguments
        if default_type == "stream" and self._needs_backlog():
            return arguments
        is_other_type = existing is not None and existing.options.queue_type != default_type
        if "x-queue-type" in fields or is_other_type:
            return arguments
        return join_table(fields | {"x-queue-type": encode_value(default_type)})

    def _needs_backlog(self) -> bool:
        """Return whether the broker has named the queue, to keep messages until they are taken."""
        return self.name == PARKED_QUEUE or _GENERATED_NAME.match(self.name) is not None

    def require_valid_flags(self, subject: str, options: QueueOptions) -> None:
        """Refuse a quorum queue, stream or parking queue that could vanish with its messages."""
        if options.queue_type == "classic" and self.name != PARKED_QUEUE:
            return
        for property_name, field, is_present in (
            ("auto-delete", "auto_delete", self.auto_delete),
            ("exclusive-owner", "exclusive", self.exclusive_owner is not None),
            ("non-durable", "durable", not self.durable),
        ):
            if is_present:
                refusal = precondition_failed(f"invalid property '{property_name}' for {subject}")
                raise refusal.because("must_be_durable").at(field)
        if options.stream is not None and (self.is_server_named or self.name == PARKED_QUEUE):
            raise precondition_failed(f"{subject} cannot be a stream: give it a name of your own")

    def require_equivalent(self, existing: Queue, arguments: bytes) -> None:
        """Refuse a redeclare that differs from the queue. `arguments` include the default type."""
        if existing.exclusive_owner is not self.exclusive_owner:
            raise locked_queue_error(existing)
        subject = existing.description()
        if self.exclusive_owner is None:  # An exclusive queue is transient, whatever was asked.
            require_same(subject, "durable", self.durable, existing.durable)
        require_same(subject, "auto_delete", self.auto_delete, existing.auto_delete)
        require_same_options(subject, arguments, existing.arguments)


def require_not_default_exchange(exchange_name: str) -> None:
    if not exchange_name:
        refusal = access_refused("operation not permitted on the default exchange")
        raise refusal.because("reserved_name")


def require_unreserved_name(kind: str, name: str) -> None:
    if name.startswith(RESERVED_PREFIX):
        refusal = access_refused(f"{kind} name '{name}' contains reserved prefix 'amq.*'")
        raise refusal.because("reserved_name").at("name")


def require_below_limit(kind: str, name: str, vhost: str, *, count: int, limit: int) -> None:
    """Refuse one more queue or exchange in a virtual host. A negative limit means none."""
    if 0 <= limit <= count:
        raise precondition_failed(
            f"cannot declare {kind} '{name}': {kind} limit in vhost '{vhost}' ({limit}) is reached"
        ).because("limit_reached", kind=kind, limit=limit)


def locked_queue_error(queue: Queue) -> RefusalError:
    return RefusalError(
        ReplyCode.RESOURCE_LOCKED,
        f"cannot obtain exclusive access to locked {queue.description()}. It could be originally"
        " declared on another connection or the exclusive property value does not match that of"
        " the original declaration.",
    ).because("exclusive_queue", name=queue.name)
