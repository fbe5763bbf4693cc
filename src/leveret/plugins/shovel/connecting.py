"""Opens a connection to one end of a shovel, with the rights of the user who defined it."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from leveret.broker.access.logins import InternalEndpoint
from leveret.broker.endpoint import Endpoint
from leveret.broker.records import ParameterRecord
from leveret.broker.section_relay import SectionRelay
from leveret.client.async_connection import AsyncConnection
from leveret.client.base_protocol import BaseProtocol
from leveret.client.errors import ClientError
from leveret.client.protocol import ClientProtocol
from leveret.client.uri import Uri
from leveret.plugin import Runtime
from leveret.plugins.shovel import validation
from leveret.plugins.shovel.definition import ShovelEnd
from leveret.plugins.shovel.local_transport import LocalTransport, Server
from leveret.protocols.amqp091.connection import Connection
from leveret.runtime.rate_limited_log import RateLimitedLog

_WHOLE_BODY_BYTES_MAX = 1 << 20  # A larger body is passed on in parts, and is not kept.


@dataclass(frozen=True)
class ShovelContext:
    """What all the shovels of a broker share."""

    runtime: Runtime
    log: RateLimitedLog
    held_bytes_max: Callable[[], int]  # One shovel's share of the memory for messages.
    port_numbers: Iterator[int]  # Stand-ins for the peer ports of connections to this broker.

    def warn(self, record: ParameterRecord, predicate: str, *values: object) -> None:
        """Log a rate-limited warning that begins with the shovel's name."""
        self.runtime.broker.scheduler.read_clock()
        self.log.warning(
            "The shovel %r in vhost %r " + predicate, record.name, record.vhost, *values
        )


@contextlib.asynccontextmanager
async def connected(
    end: ShovelEnd, record: ParameterRecord, context: ShovelContext
) -> AsyncIterator[AsyncConnection[Any]]:
    """Connect to the first of the end's URIs that works, and close the connection afterwards."""
    role, problems = "source" if end.side == "src" else "destination", []
    for uri in end.uris:
        name = f"Shovel {record.name}"
        protocol = None if end.address is None else _amqp10_protocol(uri, name)
        connection: AsyncConnection[Any] = AsyncConnection(
            uri, name=name, role=role, protocol=protocol
        )
        connection.protocol.whole_body_bytes_max = _WHOLE_BODY_BYTES_MAX
        try:
            try:
                await _open(connection, record.set_by or "", context)
            except ClientError as error:
                problems.append(str(error))
                continue
            yield connection
            return
        finally:
            await connection.close()
    raise ClientError("; ".join(problems))


def _amqp10_protocol(uri: Uri, name: str) -> BaseProtocol:
    from leveret.client.amqp10.protocol import Amqp10Protocol

    return Amqp10Protocol(uri, name)


def _server_for(connection: AsyncConnection[Any], endpoint: Endpoint) -> Server:
    if isinstance(connection.protocol, ClientProtocol):
        connection.protocol.relay = endpoint.relay = SectionRelay()
        return Connection
    from leveret.protocols.amqp10.connection import Connection as Amqp10Connection

    return Amqp10Connection


async def _open(connection: AsyncConnection[Any], set_by: str, context: ShovelContext) -> None:
    uri, broker = connection.uri, context.runtime.broker
    if uri.host:
        await connection.connect()
    else:
        addresses = "shovel", next(context.port_numbers), broker.options.node_name, 0, True
        endpoint = Endpoint(*addresses)
        if validation.is_passwordless_local(uri):
            user = validation.acting_user(broker, uri, set_by)
            if user is None:
                raise connection.error("the user whose rights it has does not exist")
            endpoint = InternalEndpoint(*addresses, user=user)
        LocalTransport(context.runtime, endpoint, connection, _server_for(connection, endpoint))
    await connection.wait_until_open()
