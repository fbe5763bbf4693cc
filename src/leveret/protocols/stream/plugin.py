"""Adds the stream protocol to a broker. Its code is imported only if one of its ports is set."""

from collections.abc import Callable
from functools import partial

from leveret.broker.broker import Broker
from leveret.plugin import Connection, Link, Registry, Runtime


def setup(registry: Registry) -> None:
    if not registry.ports:
        return
    open_connection: Callable[[Broker, Link], Connection]

    def prepare(runtime: Runtime) -> None:
        from leveret.protocols.stream.addresses import Addresses
        from leveret.protocols.stream.connection import StreamConnection

        nonlocal open_connection
        open_connection = partial(StreamConnection, Addresses(runtime))

    def connect(broker: Broker, link: Link) -> Connection:
        return open_connection(broker, link)

    registry.on_start(prepare)
    registry.add_protocol("stream", connect)
