"""`Actor`: who has done something, from where, and by what means."""

from __future__ import annotations

from typing import Final, final

from leveret.broker.endpoint import Endpoint
from leveret.message.table import encode_table, split_table, value_in

LOCAL_OPERATOR: Final = "(local operator)"  # The user of the control socket, who has no name.
_TEXT_LENGTH_MAX: Final = 255


@final
class Actor:
    """A user with the connection or request that it acts through, or else the broker itself."""

    def __init__(
        self,
        user: str,
        via: str,
        address: str = "",
        client: str = "",
        reason: str = "",
        is_operator: bool = False,
    ) -> None:
        self.user = user  # Empty for the broker.
        self.via = via  # A protocol, "HTTP", "control socket", "plugin" or "broker".
        self.address = address[:_TEXT_LENGTH_MAX]
        self.client = client[:_TEXT_LENGTH_MAX]  # The name that the client gave itself.
        self.reason = reason[:_TEXT_LENGTH_MAX]
        self.is_operator = is_operator  # Whether this is an administrator's deliberate act.

    def because(self, reason: str) -> Actor:
        """Return the actor of a consequence, such as a queue that goes with its virtual host."""
        return Actor(self.user, self.via, self.address, self.client, reason)

    def encode(self) -> bytes:
        """Return a field table, for another node."""
        return encode_table(
            {
                "user": self.user,
                "via": self.via,
                "address": self.address,
                "client": self.client,
                "reason": self.reason,
                "is_operator": self.is_operator,
            }
        )


BROKER: Final = Actor("", "broker")
PLUGIN: Final = Actor("", "plugin")
_UNKNOWN: Final = Actor("", "unknown", reason="it was asked through a node of an earlier release")


def decode_actor(table: bytes) -> Actor:
    """Return the actor that another node has encoded. Release 0.1 sends none."""
    if not len(table):
        return _UNKNOWN
    fields = split_table(table)
    texts = [str(value_in(fields, key)) for key in ("user", "via", "address", "client", "reason")]
    is_operator = value_in(fields, "is_operator") is True
    return Actor(texts[0], texts[1], texts[2], texts[3], texts[4], is_operator)


def connection_actor(user: str, endpoint: Endpoint) -> Actor:
    return Actor(user, endpoint.protocol, endpoint.peer(), endpoint.given_name())
