"""One shovel's life: connecting, trying again, and saying how it stands."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from leveret.broker.errors import RefusalError
from leveret.broker.records import ParameterRecord
from leveret.client.async_connection import Connection
from leveret.client.protocol import ClientError
from leveret.plugins.shovel import declaring, validation
from leveret.plugins.shovel.connecting import ShovelContext, connected
from leveret.plugins.shovel.definition import Definition, ShovelEnd, parse_definition
from leveret.plugins.shovel.loops import require_no_loop
from leveret.plugins.shovel.rewriting import Rewriter
from leveret.plugins.shovel.transfer import Progress, Transfer
from leveret.protocols.amqp091 import methods

STARTING = "starting"  # Also while it waits to try again.
RUNNING = "running"
TERMINATED = "terminated"

_RECONNECT_SECONDS_MIN = 0.05
_QUIET_SECONDS = 300  # Before the same reason is logged again.


def runnable_definition(record: ParameterRecord) -> Definition:
    """Raises `RefusalError` if the shovel may not run."""
    definition = parse_definition(record.value_json)
    validation.require_allowed(definition, record.set_by)
    require_no_loop(definition)
    return definition


class Worker:
    def __init__(self, record: ParameterRecord, surroundings: ShovelContext) -> None:
        self.record = record
        self.state = STARTING
        self.since = time.time()
        self.reason: str | None = None
        self.progress = Progress(surroundings.held_bytes_max, self._report)
        self.status_fields: dict[str, str] = {}  # Its two ends, under their keys in the parameter.
        self.declared: dict[str, str] = {}  # By side, the queues that it did not find.
        self._context = surroundings
        self._broker = surroundings.runtime.broker
        self._logged = "", 0.0  # A reason, and when.
        # Is awaited on each connection to the source, before anything is declared there.
        self.on_connected: Callable[[], Awaitable[None]] | None = None

    async def run(self, definition: Definition) -> bool:
        """True if it has moved all that it was to move. False if it has given up."""
        try:
            return await self._run(definition)
        finally:
            self.progress.report = lambda reason: None  # Breaks a cycle.

    def terminate(self, reason: str) -> None:
        self._set_state(TERMINATED, reason)

    async def _run(self, definition: Definition) -> bool:
        for end in (definition.source, definition.destination):
            self.status_fields |= end.names() | {f"{end.side}-uri": end.uris[0].shown}
        if isinstance(definition.delete_after, int):
            self.progress.remaining = definition.delete_after
        while True:
            try:
                async with self._connected(definition.source) as source:
                    await self._serve(definition, source)
                return True
            except (ClientError, RefusalError) as error:  # The latter for an undecodable answer.
                problem = str(error)
            if not definition.reconnect_seconds:
                self.terminate(problem)
                return False
            await self._wait_to_reconnect(definition, problem)

    async def _serve(self, definition: Definition, source: Connection) -> None:
        """The source outlasts a connection to the destination, with the messages in hand."""
        if self.on_connected is not None:
            await self.on_connected()
        own_queue = declaring.buffer_queue_of(definition, self.record, self._broker)
        queue = await declaring.declare_source(source, definition.source, own_queue)
        self._record_declared(source, definition.source)
        transfer = Transfer(source, definition, self.progress)
        while True:
            is_ready = False
            try:
                async with self._connected(definition.destination) as destination:
                    await declaring.declare_destination(destination, definition.destination)
                    self._record_declared(destination, definition.destination)
                    is_ready = True
                    await self._move(definition, transfer, source, queue, destination)
                return
            except ClientError as error:
                # For an outage they go back, where others can see and take them. No other takes
                # an exchange's, and their queue may end with the connection.
                gives_back = transfer.is_consuming and not is_ready and definition.source.queue
                if gives_back or source.failure.done() or not definition.reconnect_seconds:
                    raise
                problem = str(error)
            await self._wait_to_reconnect(definition, problem)

    async def _move(
        self,
        definition: Definition,
        transfer: Transfer,
        source: Connection,
        queue: str,
        destination: Connection,
    ) -> None:
        origin = {
            "shovelled-by": self._broker.parameters.cluster_name(),
            "shovel-type": "dynamic",
            "shovel-name": self.record.name,
            "shovel-vhost": self.record.vhost,
        }
        transfer.rewriter = Rewriter(definition, origin | self.status_fields)
        if definition.awaits_confirms:
            await destination.call(methods.CONFIRM_SELECT, False)
        if not transfer.is_consuming:
            try:
                if definition.delete_after == "queue-length":
                    self.progress.remaining = await declaring.queue_length(source, queue)
                await transfer.consume(queue)
            except ClientError as error:
                source.fail(ClientError(str(error)))
                raise
        self._set_state(RUNNING, None)
        await transfer.run(destination)

    @contextlib.asynccontextmanager
    async def _connected(self, end: ShovelEnd) -> AsyncIterator[Connection]:
        async with connected(end, self.record, self._context) as connection:
            self.status_fields[f"{end.side}-uri"] = connection.uri.shown
            yield connection

    def _record_declared(self, connection: Connection, end: ShovelEnd) -> None:
        if end.queue is not None and end.queue in connection.declared:
            self.declared[end.side] = end.queue

    async def _wait_to_reconnect(self, definition: Definition, problem: str) -> None:
        self._set_state(STARTING, problem)
        await asyncio.sleep(max(definition.reconnect_seconds, _RECONNECT_SECONDS_MIN))

    def _set_state(self, state: str, reason: str | None) -> None:
        if state != self.state:
            self.state, self.since = state, time.time()
        self._report(reason)

    def _report(self, reason: str | None) -> None:
        self.reason, now = reason, time.monotonic()
        if reason is not None and (
            reason != self._logged[0] or now > self._logged[1] + _QUIET_SECONDS
        ):
            self._logged = reason, now
            state = "not running" if self.state == TERMINATED else "held up"
            self._context.warn(self.record, "is %s: %r", state, reason)
