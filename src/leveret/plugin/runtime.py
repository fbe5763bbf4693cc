"""The running broker, as a service or an HTTP handler sees it. Both run on its event loop."""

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
    @property
    def broker(self) -> Broker: ...

    async def wait(self, pending: Future | None) -> None:
        """For what a broker call returned, such as the sync of a declaration."""

    async def attempt(self, action: Callable[[], Any]) -> Any:
        """Make a broker call and return its result. A coroutine is run to its end."""


class Runtime(_BrokerAccess, Protocol):
    @property
    def peers(self) -> Peers | None:
        """None unless the broker is a node of a cluster."""

    def channel(self, vhost: str = "/") -> AbstractAsyncContextManager[Channel]:
        """With every right."""

    def guard(self, call: Callable[[], object]) -> None:
        """Make the call, and log what it raises as the plugin's fault.

        Whatever a plugin leaves with the broker to be called later should come through here.
        """

    def node_for(self, key: str) -> str | None:
        """The one running node of the cluster that should do the work called `key`.

        All nodes agree on it, within moments of a change. A paused node never names itself.
        """

    def on_nodes_changed(self, callback: Callable[[], None]) -> None:
        """Is called whenever `node_for` may have a new answer."""


class Request(_BrokerAccess, Protocol):
    """Its user has logged in, and has the route's right."""

    @property
    def user(self) -> User: ...

    @property
    def path(self) -> Mapping[str, str]:
        """The values of the route's `{variables}`."""

    @property
    def query(self) -> Mapping[str, str]: ...

    def vhost(self) -> VirtualHost:
        """The path's `{vhost}`."""

    def channel(self, vhost: str | None = None) -> AbstractAsyncContextManager[Channel]:
        """With the user's rights, by default in the path's `{vhost}`, or else in "/"."""

    def client(self) -> Client:
        """The user at work there, with the rights of a connection."""
