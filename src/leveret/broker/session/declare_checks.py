"""The checks that a new queue and a new exchange share."""

from leveret.broker.access.permissions import READ, WRITE
from leveret.broker.errors import precondition_failed
from leveret.broker.session.client import Client
from leveret.message.table import decode_value, split_table


def require_below_limit(vhost_name: str, kind: str, name: str, count: int, limit: int) -> None:
    """Refuse one more queue or exchange if `count` has reached `limit`. A negative one is off."""
    if 0 <= limit <= count:
        raise precondition_failed(
            f"cannot declare {kind} '{name}': {kind} limit in vhost '{vhost_name}' ({limit})"
            " is reached"
        ).because("limit_reached", kind=kind, limit=limit)


def require_may_forward(
    client: Client, kind: str, name: str, arguments: bytes, argument_name: str
) -> None:
    """Require the permissions of a binding, if the named argument sends messages to an exchange."""
    exchange = decode_value(split_table(arguments).get(argument_name, b"V"))
    if isinstance(exchange, str):
        client.require_permission(READ, kind, name)
        client.require_permission(WRITE, "exchange", exchange)
