"""The running broker, as a plugin's services and HTTP handlers see it. Both run on its loop."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from leveret.broker.access.users import User
from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.session.client import Client
from leveret.plugin.channels import Channel
from leveret.plugin.peers import Peers
from leveret.runtime.future import Future


class _BrokerAccess(Protocol):
    """Direct access to the broker's own objects."""

    @property
    def broker(self) -> Broker: ...

    async def wait(self, pending: Future | None) -> None:
        """Wait for a future that a broker call has returned, such as the sync of a declare."""

    async def attempt(self, action: Callable[[], Any]) -> Any:
        """Make a broker call and return its result.

        A coroutine is run to its end by the broker's scheduler, so it cannot await asyncio.
        """


class Runtime(_BrokerAccess, Protocol):
    """The running broker, as a plugin's service sees it."""

    @property
    def peers(self) -> Peers | None:
        """The other nodes, or None unless the broker is a node of a cluster."""

    def channel(self, vhost: str = "/") -> AbstractAsyncContextManager[Channel]:
        """Open a channel that has every right in a virtual host."""

    def guard(self, call: Callable[[], object]) -> None:
        """Make a call, and log any exception as the plugin's fault.

        Every callback that a plugin leaves with the broker should be wrapped in this.
        """

    def listener_address(self, protocol: str) -> tuple[str, int] | None:
        """Return the host and port of a listener, such as "mqtt/ssl", or None if it is not open.

        In a cluster, one on every interface has the host at which other nodes reach this node.
        """

    def node_for(self, key: str) -> str | None:
        """Return the one running node that should do the work called `key`.

        All nodes agree on it within moments of a change. A paused node never names itself.
        """

    def on_nodes_changed(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever `node_for` may have a new answer."""


class Request(_BrokerAccess, Protocol):
    """An HTTP request whose user has logged in and has the route's right."""

    @property
    def user(self) -> User: ...

    @property
    def path(self) -> Mapping[str, str]:
        """The values of the route's `{variables}`."""

    @property
    def query(self) -> Mapping[str, str]: ...

    def vhost(self) -> VirtualHost:
        """Return the virtual host that the path's `{vhost}` names."""

    def channel(self, vhost: str | None = None) -> AbstractAsyncContextManager[Channel]:
        """Open a channel with the user's rights.

        The default vhost is the path's `{vhost}`, or else "/".
        """

    def client(self) -> Client:
        """Return a client for the user in the path's `{vhost}`, with the rights of a connection."""
