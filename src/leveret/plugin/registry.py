"""The interface through which a plugin adds to the broker."""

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
    """The argument of a plugin's `setup`, which runs once per broker, before its data is read.

    A process may hold several brokers, so state belongs in objects that `setup` creates.
    """

    @property
    def ports(self) -> Ports:
        """The ports that the operator has set for this plugin's protocol."""

    def settings(self, shape: type[_T]) -> _T:
        """Return the plugin's table of settings as a dataclass, a msgspec struct or a dict.

        An invalid value or an unknown key keeps the broker from starting.
        """

    def add_exchange_type(
        self, name: str, make: Callable[[dict[str, Any]], ExchangeType], description: str = ""
    ) -> None:
        """Add an exchange type. `make` is called with the arguments of each exchange."""

    def add_matcher(
        self, name: str, make: Callable[[Arguments], Matcher], description: str = ""
    ) -> None:
        """Add an exchange type that works on the broker's own objects, and so decodes nothing."""

    def add_authenticator(self, authenticate: Authenticator) -> None:
        """Add a check for the passwords of users that the broker does not have."""

    def add_stream_protocol(
        self,
        name: str,
        serve: Callable[[Peer], Awaitable[None]],
        *,
        login_seconds: float | None = 10,
    ) -> None:
        """Serve a protocol on `ports`, with one call of `serve` for the life of each connection.

        A client that has not logged in within `login_seconds` is dropped.
        """

    def add_protocol(
        self,
        name: str,
        connect: Callable[[Broker, Link], Connection],
        *,
        websocket_subprotocols: Sequence[str] = (),
        websocket_message_end: Callable[[bytes, int], int] | None = None,
    ) -> None:
        """Serve a protocol on `ports` that works on the broker's own objects, and needs no task.

        Over WebSocket its output is a stream of binary messages, unless
        `websocket_message_end(data, start)` returns where each frame ends. Each frame is then one
        message, which is text if it is UTF-8.
        """

    def add_route(
        self,
        target: str,
        handler: Callable[..., Awaitable[object]],
        right: RightName = "administrator",
        *,
        query: Sequence[str] | None = None,
        checks_vhost: bool = True,
    ) -> None:
        """Add an HTTP route. `target` is the method and the path, such as "GET /api/audit/{vhost}".

        The handler is `async (request[, body]) -> answer`. Its annotations give the types of the
        JSON, and an answer of None means 204. If `query` lists the parameters that the handler
        reads, others are refused as on the broker's own routes.
        """

    def add_service(self, run: Callable[[Runtime], Awaitable[None]]) -> None:
        """Add a task that starts once the data has been read.

        It is cancelled when the broker stops.
        """

    def on_start(self, prepare: Callable[[Runtime], None]) -> None:
        """Call `prepare` once the data has been read, before definitions are imported.

        If it raises, the broker does not start.
        """
