"""What a plugin can add to the broker."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

from leveret.broker.arguments import Arguments
from leveret.broker.binding import Matcher
from leveret.broker.broker import Broker
from leveret.plugin.authentication import Authenticator
from leveret.plugin.exchanges import ExchangeType
from leveret.plugin.protocols import Connection, Link, Peer, Ports
from leveret.plugin.runtime import Runtime

_T = TypeVar("_T")

RightName = Literal[
    "anyone",
    "management",
    "policymaker",
    "monitoring",
    "policymaker_or_monitoring",
    "administrator",
]


class Registry(Protocol):
    """Given to `setup` once for each broker, before its data is read.

    A process may hold several brokers, so state belongs in objects that `setup` makes.
    """

    @property
    def ports(self) -> Ports:
        """Those that the operator has set for this plugin's protocol."""

    def settings(self, shape: type[_T]) -> _T:
        """The plugin's table of the settings, as a dataclass, a msgspec struct or a dict.

        A value that does not fit, or a key that is not known, stops the start.
        """

    def add_exchange_type(
        self, name: str, make: Callable[[dict[str, Any]], ExchangeType], description: str = ""
    ) -> None:
        """`make` is given the exchange's arguments."""

    def add_matcher(
        self, name: str, make: Callable[[Arguments], Matcher], description: str = ""
    ) -> None:
        """An exchange type that works on the broker's own objects, and decodes nothing."""

    def add_authenticator(self, authenticate: Authenticator) -> None:
        """Is asked about a password whose user the broker does not have."""

    def add_stream_protocol(
        self,
        name: str,
        serve: Callable[[Peer], Awaitable[None]],
        *,
        login_seconds: float | None = 10,
    ) -> None:
        """Is listened for on `ports`. Each connection lasts as long as its call of `serve`.

        A peer that has not logged in within `login_seconds` is dropped.
        """

    def add_protocol(
        self,
        name: str,
        connect: Callable[[Broker, Link], Connection],
        *,
        websocket_subprotocols: Sequence[str] = (),
        websocket_message_end: Callable[[bytes, int], int] | None = None,
    ) -> None:
        """Likewise, but it works on the broker's own objects, and needs no task.

        Over WebSocket its output is a stream of binary messages, unless
        `websocket_message_end(data, start)` tells where each frame ends. Each is then one message,
        which is text if it is UTF-8.
        """

    def add_route(
        self,
        target: str,
        handler: Callable[..., Awaitable[object]],
        right: RightName = "administrator",
        *,
        query: Sequence[str] = (),
        checks_vhost: bool = True,
    ) -> None:
        """`target` is the method and the path, such as "GET /api/audit/{vhost}".

        The handler is `async (request[, body]) -> answer`. Its annotations give the shapes of the
        JSON, and an answer of None means 204.
        """

    def add_service(self, run: Callable[[Runtime], Awaitable[None]]) -> None:
        """Runs from when the data has been read. It is cancelled when the broker stops."""

    def on_start(self, prepare: Callable[[Runtime], None]) -> None:
        """Is called when the data has been read, before definitions are imported.

        If it raises, the broker does not start.
        """
