"""What a client may declare, and when a second declaration means the same queue."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from leveret.broker.arguments import require_same
from leveret.broker.errors import RefusalError, ReplyCode, access_refused, precondition_failed
from leveret.broker.queue.features.parking_order import PARKED_QUEUE
from leveret.broker.queue.options import QueueOptions, require_same_options
from leveret.broker.queue.queue import Queue
from leveret.message.table import encode_value, join_table, split_table

if TYPE_CHECKING:
    from leveret.broker.session.client import Client

RESERVED_PREFIX: Final = "amq."


def with_default_queue_type(arguments: bytes, default: str, current: Queue | None) -> bytes:
    """A queue that predates the default can still be redeclared as it was."""
    if default != "quorum" or (current is not None and not current.options.quorum):
        return arguments
    fields = split_table(arguments)
    if "x-queue-type" in fields:
        return arguments
    return join_table(fields | {"x-queue-type": encode_value("quorum")})


def require_not_default_exchange(exchange_name: str) -> None:
    if not exchange_name:
        raise access_refused("operation not permitted on the default exchange").because(
            "reserved_name"
        )


def require_unreserved_name(kind: str, name: str) -> None:
    if name.startswith(RESERVED_PREFIX):
        refusal = access_refused(f"{kind} name '{name}' contains reserved prefix 'amq.*'")
        raise refusal.because("reserved_name").at("name")


def require_valid_flags(
    subject: str,
    name: str,
    options: QueueOptions,
    durable: bool,
    exclusive: bool,
    auto_delete: bool,
) -> None:
    """A quorum queue and the parking queue must last."""
    flaws = (
        ("auto-delete", "auto_delete", auto_delete),
        ("exclusive-owner", "exclusive", exclusive),
        ("non-durable", "durable", not durable),
    )
    for flaw, field, present in flaws:
        if present and (options.quorum or name == PARKED_QUEUE):
            refusal = precondition_failed(f"invalid property '{flaw}' for {subject}")
            raise refusal.because("must_be_durable").at(field)


def require_same_queue(
    queue: Queue, durable: bool, owner: Client | None, auto_delete: bool, arguments: bytes
) -> None:
    if queue.exclusive_owner is not owner:
        raise locked_queue_error(queue)
    subject = queue.description()
    if owner is None:  # An exclusive queue is never durable, whatever was asked.
        require_same(subject, "durable", durable, queue.durable)
    require_same(subject, "auto_delete", auto_delete, queue.auto_delete)
    require_same_options(subject, arguments, queue.arguments)


def locked_queue_error(queue: Queue) -> RefusalError:
    return RefusalError(
        ReplyCode.RESOURCE_LOCKED,
        f"cannot obtain exclusive access to locked {queue.description()}. It could be originally"
        " declared on another connection or the exclusive property value does not match that of"
        " the original declaration.",
    ).because("exclusive_queue", name=queue.name)
