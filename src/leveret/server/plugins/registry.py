"""Collects what one plugin adds to the broker."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from leveret.broker.arguments import Arguments
from leveret.broker.binding import Matcher
from leveret.broker.errors import require_name
from leveret.management.http.routing import Handler, Route
from leveret.plugin import Authenticator, ExchangeType, Ports, Runtime
from leveret.runtime.scheduler import Scheduler
from leveret.server.network.client_socket import Connect, ServedProtocol
from leveret.server.plugin_faults import PLUGIN_ERRORS, FaultReporter
from leveret.server.plugins.exchanges import DecodingMatcher, GuardedMatcher
from leveret.server.plugins.routes import make_route
from leveret.server.plugins.runtime import PluginRuntime
from leveret.server.plugins.streams import Serve, StreamConnection
from leveret.server.settings import SettingError, Settings, unknown_setting
from leveret.server.variables import VariableError, read_secret

_T = TypeVar("_T")


class Plugin:
    """A loaded plugin. It implements the `plugin.Registry` that its `setup` is given."""

    runtime: PluginRuntime  # Set once the data directory has been read.

    def __init__(self, name: str, settings: Settings, scheduler: Scheduler) -> None:
        self.name = name
        self.package = ""
        self.version = ""
        self.faults = FaultReporter(name, scheduler)
        self.ports = Ports(*[port for _, port in settings.ports_of(name)])
        self.exchange_types: dict[str, Callable[[Arguments], Matcher]] = {}
        self.descriptions: dict[str, str] = {}  # Of the exchange types, by name.
        self.authenticators: list[Authenticator] = []
        self.protocol: ServedProtocol | None = None
        self.routes: list[Route] = []
        self.services: list[Callable[[Runtime], Awaitable[None]]] = []
        self.services_failed = 0
        self.preparations: list[Callable[[Runtime], None]] = []
        self._table = {
            key: value
            for key, value in settings.plugin.get(name, {}).items()
            if key not in asdict(self.ports)
        }
        self._unread = set(self._table)

    def settings(self, shape: type[_T]) -> _T:
        fields = getattr(inspect.type_info(shape), "fields", None)
        known = list(self._table) if fields is None else [field.encode_name for field in fields]
        table = dict(self._table)
        for key in [key for key in table if key not in known]:
            stem, origin = key.removesuffix("_file"), f"plugin.{self.name}.{key}"
            if stem not in known:
                raise unknown_setting(f"plugin.{self.name}", key, known)
            if stem in table:
                raise SettingError(f"{origin} and {stem} are both set; unset one")
            try:
                table[stem] = read_secret(str(table.pop(key)), origin)
            except VariableError as error:
                raise SettingError(str(error)) from None
        self._unread.clear()
        try:
            return msgspec.convert(table, shape, strict=False)
        except msgspec.ValidationError as error:
            raise SettingError(f"plugin.{self.name} is not valid: {error}") from None

    def add_exchange_type(
        self, name: str, make: Callable[[dict[str, Any]], ExchangeType], description: str = ""
    ) -> None:
        matcher = partial(DecodingMatcher, make, lambda: self.runtime.broker.store)
        self.add_matcher(name, matcher, description)

    def add_matcher(
        self, name: str, make: Callable[[Arguments], Matcher], description: str = ""
    ) -> None:
        require_name("type", name)
        self.exchange_types[name] = partial(GuardedMatcher, make, self.faults)
        self.descriptions[name] = description or f"From the plugin {self.name}"

    def add_authenticator(self, authenticate: Authenticator) -> None:
        self.authenticators.append(authenticate)

    def add_stream_protocol(
        self, name: str, serve: Serve, *, login_seconds: float | None = 10
    ) -> None:
        self.add_protocol(
            name, lambda _, link: StreamConnection(name, serve, login_seconds, self.runtime, link)
        )

    def add_protocol(
        self,
        name: str,
        connect: Connect,
        *,
        websocket_subprotocols: Sequence[str] = (),
        websocket_message_end: Callable[[bytes, int], int] | None = None,
    ) -> None:
        if self.protocol is not None:
            raise ValueError("a plugin has one set of ports, so it may add one protocol")
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or name.startswith(("amqp", "http")):
            raise ValueError(f"{name!r} cannot name a protocol")
        if websocket_message_end is not None:
            websocket_message_end = partial(_message_end, websocket_message_end, self.faults)
        self.protocol = ServedProtocol(
            name, connect, tuple(websocket_subprotocols), websocket_message_end, self.faults
        )

    def add_route(
        self,
        target: str,
        handler: Handler,
        right: str = "administrator",
        *,
        query: Sequence[str] | None = None,
        checks_vhost: bool = True,
    ) -> None:
        self.routes.append(
            make_route(target, handler, right, query, checks_vhost, lambda: self.runtime)
        )

    def add_service(self, run: Callable[[Runtime], Awaitable[None]]) -> None:
        self.services.append(run)

    def on_start(self, prepare: Callable[[Runtime], None]) -> None:
        self.preparations.append(prepare)

    def require_settings_used(self) -> None:
        """Refuse settings that the plugin has not read, which are mistakes that would go unseen."""
        for key in sorted(self._unread):
            raise unknown_setting(f"plugin.{self.name}", key, [])
        if self.ports and self.protocol is None:
            raise SettingError("a port is set for it, but it adds no protocol")


def _message_end(
    find: Callable[[bytes, int], int], faults: FaultReporter, data: bytes, start: int
) -> int:
    """Call a plugin's `websocket_message_end`, which runs within a turn and so must not raise.

    After a fault, all the remaining data is sent as one message.
    """
    try:
        end = int(find(data, start))
        if end <= start:
            raise ValueError("a frame must end after its start")
    except PLUGIN_ERRORS as error:
        faults.report("to find the end of a frame", error, log_text=False)
        return len(data)
    return end
