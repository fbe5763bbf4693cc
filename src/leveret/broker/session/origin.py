"""Says who a consumer is, also on the queue's node if the client is connected to another.

The client's node adds an argument to the consumer that it asks the queue's node for. A node on
release 0.1 neither sends nor reads it.
"""

from dataclasses import astuple, dataclass
from typing import Final

from leveret.broker.filters.arguments import size_without_filter
from leveret.broker.session.subscription import CONSUMER_ARGUMENT_BYTES_MAX, Subscription
from leveret.message.table import encode_value, join_table, split_table, value_in

_ARGUMENT: Final = "x-leveret-origin"
_NAME_LENGTH_MAX: Final = 100
_CONSUMER_KEYS: Final = ("consumer_tag", "user", "connection", "node")


@dataclass(frozen=True)
class Origin:
    """The client behind a consumer."""

    consumer_tag: str
    connection: str
    client: str  # The name that the application gave its connection, or else its user's.
    host: str
    node: str
    product: str  # Its client library.
    user: str


def origin_of(consumer: Subscription) -> Origin | None:
    """Return a consumer's client, or None if it is a plugin or its node has not said."""
    session = consumer.session
    if session.throttle is not None:  # It stands in for a consumer on another node.
        sent = value_in(split_table(consumer.arguments), _ARGUMENT)
        if not isinstance(sent, list) or len(sent) < 7:
            return None
        return Origin(*[str(value) for value in sent[:7]])
    endpoint = session.client.endpoint
    if endpoint is None:
        return None
    product = value_in(split_table(endpoint.client_properties), "product")
    return Origin(
        consumer_tag=consumer.tag or "",
        connection=endpoint.name(),
        client=(endpoint.given_name() or session.client.user.name)[:_NAME_LENGTH_MAX],
        host=endpoint.peer_host,
        node=session.context.node_name,
        product=str(product or "")[:_NAME_LENGTH_MAX],
        user=session.client.user.name,
    )


def consumer_of(consumer: Subscription) -> dict[str, str]:
    """Return a consumer's tag, user, connection and node. What is unknown is empty.

    One without a connection, such as a shovel or a `get` over HTTP, has its means in its place.
    """
    session, origin = consumer.session, origin_of(consumer)
    if origin is not None:
        values = [origin.consumer_tag, origin.user, origin.connection, origin.node]
    elif session.throttle is None:
        actor = session.client.actor
        values = [consumer.tag or "", actor.user, actor.via, session.context.node_name]
    else:
        sent = split_table(session.remote_getter)
        values = [str(value_in(sent, key) or "") for key in _CONSUMER_KEYS]
    return dict(zip(_CONSUMER_KEYS, values, strict=True))


def arguments_with_origin(consumer: Subscription) -> bytes:
    """Return a consumer's arguments for the queue's node, with its origin if there is room."""
    fields = split_table(consumer.arguments)
    fields.pop(_ARGUMENT, None)  # A client may not say that it is another.
    origin = origin_of(consumer)
    if origin is not None:
        extended = join_table(fields | {_ARGUMENT: encode_value(list(astuple(origin)))})
        if size_without_filter(extended) <= CONSUMER_ARGUMENT_BYTES_MAX:
            return extended
    return join_table(fields)
