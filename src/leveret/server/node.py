"""A running broker with its data directory and its listener, on the current event loop."""

import asyncio
import contextlib
import errno
import os
import resource
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from random import SystemRandom

from leveret.broker.broker import Broker
from leveret.server.amqp_socket import AmqpSocket, Sockets
from leveret.server.loop_host import LoopHost
from leveret.server.memory_alarm import MemoryAlarm
from leveret.server.settings import Settings
from leveret.storage.disk import LocalDisk
from leveret.storage.errors import DamageError, StorageError
from leveret.storage.store import Store

_DESCRIPTORS_KEPT = 64  # For storage, listeners and the loop.
_LISTEN_BACKLOG = 4096
_GOODBYE_SECONDS = 1.0
_SHUTDOWN_REASON = "broker forced connection closure with reason 'shutdown'"


class StartError(Exception):
    """One line that tells the operator what to put right."""


@dataclass(frozen=True)
class Node:
    host: LoopHost
    broker: Broker
    url: str


@contextlib.asynccontextmanager
async def run_node(settings: Settings) -> AsyncIterator[Node]:
    """Listens only once all else is ready. Leaving the block stops it cleanly."""
    with contextlib.ExitStack() as resources:
        host = LoopHost()
        broker = _open_broker(settings, host, resources)
        MemoryAlarm(host.scheduler, broker.gate, settings.memory_alarm_bytes).check()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        sockets = Sockets(broker, max(descriptors - _DESCRIPTORS_KEPT, descriptors // 4))
        try:
            listener = await _listen(settings, host, broker, sockets)
            with contextlib.closing(listener):
                yield Node(host, broker, _url(listener))
        finally:
            await _stop(host, broker, sockets)


def _open_broker(settings: Settings, host: LoopHost, resources: contextlib.ExitStack) -> Broker:
    path, random = settings.data_path(), SystemRandom()
    try:
        disk = resources.enter_context(contextlib.closing(LocalDisk(path)))
        store = Store(host.scheduler, disk, settings.storage_limits(), random)
        resources.callback(store.close)
        resources.callback(host.close)
        broker = Broker(host.scheduler, store, settings.broker_limits(), random)
        broker.start()
    except (OSError, StorageError) as error:
        problem = error.strerror if isinstance(error, OSError) else str(error)
        if isinstance(error, FileExistsError):
            problem = "it is not a directory"
        advice = "; see 'leveret check --repair'" if isinstance(error, DamageError) else ""
        raise StartError(f"cannot use the data directory {path}: {problem}{advice}") from error
    return broker


async def _listen(
    settings: Settings, host: LoopHost, broker: Broker, sockets: Sockets
) -> asyncio.Server:
    try:
        return await asyncio.get_running_loop().create_server(
            lambda: AmqpSocket(host, broker, sockets),
            settings.bind,
            settings.amqp_port,
            backlog=_LISTEN_BACKLOG,
        )
    except (OSError, UnicodeError) as error:
        code = error.errno if isinstance(error, OSError) else None
        if code is None or isinstance(error, socket.gaierror):
            problem = "no such address"
        elif code == errno.EADDRINUSE:
            problem = "the port is already in use; choose another with --amqp-port"
        else:
            problem = os.strerror(code)
        raise StartError(
            f"cannot listen on {settings.bind}:{settings.amqp_port}: {problem}"
        ) from error


def _url(listener: asyncio.Server) -> str:
    address, port = listener.sockets[0].getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"amqp://[{address}]:{port}/" if ":" in address else f"amqp://{address}:{port}/"


async def _stop(host: LoopHost, broker: Broker, sockets: Sockets) -> None:
    try:
        if not host.is_halted():
            broker.begin_stopping()
            # Lets publishers have the confirms that are on their way.
            await host.wait(broker.store.journal.committed(), _GOODBYE_SECONDS)
            for client in list(sockets.open):
                client.shut_down(_SHUTDOWN_REASON)
            if sockets.open:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(sockets.emptied.wait(), _GOODBYE_SECONDS)
            await host.wait(broker.stop())
    finally:
        for client in list(sockets.open):
            client.abort()
