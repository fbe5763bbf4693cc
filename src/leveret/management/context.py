"""What the HTTP API is given by the server that runs it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from leveret.broker.broker import Broker
from leveret.broker.endpoint import Endpoint
from leveret.management.audit.audit_log import AuditLog
from leveret.management.http.routing import Route
from leveret.management.live_settings import LiveSettings
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.cluster.node import ClusterNode

METRICS_PROTOCOL = "http/prometheus"

_T = TypeVar("_T")


@dataclass(frozen=True)
class Listener:
    """A port on which the server accepts connections."""

    protocol: str  # As RabbitMQ names it, such as amqp, amqp/ssl, https or http/web-mqtt.
    address: str
    port: int

    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.address, self.address)
        place = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        if self.protocol == METRICS_PROTOCOL:
            return f"http://{place}/metrics"
        if "/web-" in self.protocol:
            return f"{'wss' if self.protocol.startswith('https') else 'ws'}://{place}/ws"
        return f"{self.protocol.replace('/ssl', 's')}://{place}/"


class PluginStatus(Struct):
    """What a loaded plugin adds, and how often it has failed."""

    name: str
    package: str
    version: str
    exchange_types: dict[str, str]  # Each with its description.
    protocols: list[str]
    routes: list[str]
    authenticators: int
    services: int
    services_failed: int
    faults: int


@dataclass(frozen=True)
class Context:
    """The broker, and the facts about its server that handlers need."""

    broker: Broker
    audit: AuditLog
    wait: Callable[[Future[object]], Awaitable[None]]  # Also raises if the broker fails.
    describe: Callable[[asyncio.BaseTransport], Endpoint | None]  # None if the peer has gone.
    listeners: list[Listener]  # Grows as the server starts.
    settings: LiveSettings
    data_dir: Path
    started_at_ms: int
    memory_bytes_max: Callable[[], int]
    connections_max: int
    descriptors_max: int
    lacks_descriptors: Callable[[], bool] = bool  # Whether a new client would be refused for that.
    plugins: Callable[[], list[PluginStatus]] = list
    plugin_routes: tuple[Route, ...] = ()
    cluster: ClusterNode | None = None

    @property
    def host_names(self) -> frozenset[str]:
        return self.settings.host_names

    @property
    def certificate_path(self) -> Path | None:
        return self.settings.certificate_path

    def certificate_paths(self) -> list[Path]:
        paths = [self.certificate_path, *self.settings.cluster_certificate_paths]
        return list(dict.fromkeys(filter(None, paths)))

    async def run_in_thread(self, work: Callable[[], _T]) -> _T:
        job = self.broker.scheduler.run_in_thread(work)
        await self.wait(job)
        return job.result()
