"""What the HTTP API is given by the server that runs it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

from leveret.broker.broker import Broker
from leveret.broker.endpoint import Endpoint
from leveret.runtime.pending import Pending

_T = TypeVar("_T")


@dataclass(frozen=True)
class Listener:
    protocol: str  # As RabbitMQ names it: amqp, amqp/ssl, http or https.
    address: str
    port: int

    def url(self) -> str:
        scheme = self.protocol.replace("/ssl", "s")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.address, self.address)
        return (
            f"{scheme}://[{host}]:{self.port}/"
            if ":" in host
            else f"{scheme}://{host}:{self.port}/"
        )


@dataclass(frozen=True)
class Context:
    """Handlers run on the broker's loop, and call it directly."""

    broker: Broker
    wait: Callable[[Pending], Awaitable[None]]  # Raises if the broker fails first.
    describe: Callable[[asyncio.BaseTransport], Endpoint | None]  # None if the peer has gone.
    listeners: list[Listener]  # Grows as the server starts.
    host_names: frozenset[str]  # By which the operator says that this server is reached.
    data_dir: Path
    started_at_ms: int
    memory_bytes_max: int
    connections_max: int
    descriptors_max: int
    certificate_path: Path | None = None  # The server's own, if it serves TLS.

    async def off_loop(self, work: Callable[[], _T]) -> _T:
        job = self.broker.scheduler.offload(work)
        await self.wait(job.finished)
        if job.error is not None:
            raise job.error
        return cast(_T, job.result)
