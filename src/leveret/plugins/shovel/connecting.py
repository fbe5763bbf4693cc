"""Opens a connection to one end of a shovel, with the rights of whoever defined it."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from leveret.broker.access.logins import InternalEndpoint
from leveret.broker.endpoint import Endpoint
from leveret.broker.records import ParameterRecord
from leveret.client.async_connection import Connection
from leveret.client.protocol import ClientError
from leveret.plugin import Runtime
from leveret.plugins.shovel import validation
from leveret.plugins.shovel.definition import ShovelEnd
from leveret.plugins.shovel.local_transport import LocalTransport
from leveret.runtime.rate_limited_log import RateLimitedLog


@dataclass(frozen=True)
class ShovelContext:
    runtime: Runtime
    log: RateLimitedLog
    held_bytes_max: Callable[[], int]
    port_numbers: Iterator[int]  # They stand for the ports of connections to this broker.

    def warn(self, record: ParameterRecord, predicate: str, *values: object) -> None:
        self.runtime.broker.scheduler.read_clock()
        self.log.warning(
            "The shovel %r in vhost %r " + predicate, record.name, record.vhost, *values
        )


@contextlib.asynccontextmanager
async def connected(
    end: ShovelEnd, record: ParameterRecord, surroundings: ShovelContext
) -> AsyncIterator[Connection]:
    """A connection by the first URI that works."""
    role, problems = "source" if end.side == "src" else "destination", []
    for uri in end.uris:
        connection = Connection(uri, role, f"Shovel {record.name}")
        try:
            try:
                await _open(connection, record.set_by or "", surroundings)
            except ClientError as error:
                problems.append(str(error))
                continue
            yield connection
            return
        finally:
            await connection.close()
    raise ClientError("; ".join(problems))


async def _open(connection: Connection, set_by: str, surroundings: ShovelContext) -> None:
    uri, broker = connection.uri, surroundings.runtime.broker
    if uri.host:
        await connection.dial()
    else:
        place = "shovel", next(surroundings.port_numbers), broker.options.node_name, 0, True
        endpoint = Endpoint(*place)
        if validation.is_passwordless_local(uri):
            user = validation.acting_user(broker, uri, set_by)
            if user is None:
                raise connection.error("the user whose rights it has does not exist")
            endpoint = InternalEndpoint(*place, user=user)
        LocalTransport(surroundings.runtime, endpoint, connection)
    await connection.opened()
