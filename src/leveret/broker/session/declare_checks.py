"""The checks that a new queue and a new exchange share."""

from leveret.broker.access.permissions import READ, WRITE
from leveret.broker.session.client import Client
from leveret.message.table import decode_value, split_table


def require_may_forward(
    client: Client, kind: str, name: str, arguments: bytes, argument_name: str
) -> None:
    """Require the permissions of a binding, if the named argument sends messages to an exchange."""
    exchange = decode_value(split_table(arguments).get(argument_name, b"V"))
    if isinstance(exchange, str):
        client.require_permission(READ, kind, name)
        client.require_permission(WRITE, "exchange", exchange)
