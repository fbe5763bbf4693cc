"""Keeps the links to one peer open, and notices when the peer falls silent or dies.

Of two nodes, the one whose name sorts first dials. The other only probes, while it has no link.
The control link comes first. The data links follow once both nodes have each other's initial state.

A peer that falls silent is given up in steps, so that a short stall costs its clients little. After
the grace period, changes of definitions go on without it. After `Timing.failover_timeout`, its
replication link is dropped, which starts elections. After `Timing.silence_timeout`, all links are.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from leveret.broker.link import Link
from leveret.cluster.errors import LinkError
from leveret.cluster.links.connection import PeerConnection, Receiver
from leveret.cluster.links.control import ControlLink, Topic
from leveret.cluster.links.control_frames import EMPTY_BODY
from leveret.cluster.links.dialer import PeerDialer
from leveret.cluster.links.handshake import CONTROL, PROBE, REPLICATION, Greeting
from leveret.cluster.links.listener import NotReadyError
from leveret.cluster.membership.peer import Heartbeat, Peer
from leveret.cluster.membership.routing_lease import RoutingLease
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.tasks import Tasks

INITIAL_STATE_SENT = "members.introduced"  # The topic that follows all that `on_up` sends.

ReceiverFactory = Callable[[str, Link], Receiver]  # Takes a node's name and a new link to it.

_REDIAL_SECONDS_MIN = 0.02

_log = logging.getLogger("leveret.cluster")


@dataclass(kw_only=True)
class LinkContext:
    """What the links to all peers share."""

    local_name: str
    dialer: PeerDialer
    mirror: MetadataMirror
    routing_lease: RoutingLease
    tasks: Tasks
    on_change: Callable[[], None]  # A link has opened or ended, or could not be opened.
    topics: dict[str, Topic] = field(default_factory=dict)
    receiver_factories: dict[str, ReceiverFactory] = field(default_factory=dict)  # By purpose.
    on_up: list[Callable[[Peer], None]] = field(default_factory=list)
    on_down: list[Callable[[Peer], None]] = field(default_factory=list)
    on_gone: list[Callable[[Peer], None]] = field(default_factory=list)


class PeerLinks:
    """Opens, accepts and ends the links to one peer, and records their state in its `Peer`."""

    def __init__(self, peer: Peer, context: LinkContext) -> None:
        self.peer = peer
        self._context = context
        self._tasks = context.tasks
        self._is_dialer = context.local_name < peer.name
        self._dial_task: asyncio.Task[None] | None = None
        self._data_bytes = 0  # Received on the data links, as of the last check for silence.
        self._data_silent_seconds = 0.0

    def start_dialling(self) -> None:
        self._dial_task = self._tasks.spawn(self._keep_dialling())

    def stop_dialling(self) -> None:
        if self._dial_task is not None:
            self._dial_task.cancel()

    def missing_data_link(self) -> str | None:
        """Return the purpose of a data link that is not open, although both nodes are ready."""
        if not self.peer.is_serving or self.peer.is_silent or self._is_paused():
            return None
        purposes = self._context.receiver_factories
        return next((purpose for purpose in purposes if purpose not in self.peer.data_links), None)

    def check_greeting(self, greeting: Greeting) -> None:
        """Raise `LinkError` if the link that the peer asks for cannot be accepted."""
        peer = self.peer
        if greeting.purpose == CONTROL:
            if greeting.boot_id != peer.boot_id and greeting.booted_at < peer.booted_at:
                raise LinkError(f"a later process has joined as node {peer.name!r}")
        elif greeting.purpose not in self._context.receiver_factories:
            raise LinkError(f"there is no link for {greeting.purpose!r}")
        elif greeting.boot_id != peer.boot_id or not peer.has_initial_state or self._is_paused():
            raise NotReadyError("it is not ready for that link")

    def attach(self, connection: PeerConnection, greeting: Greeting) -> None:
        """Start using an authenticated connection, in place of any earlier one for its purpose."""
        if connection.is_lost:
            return
        if greeting.purpose == CONTROL:
            self._attach_control_link(connection, greeting)
        else:
            self._attach_data_link(connection, greeting.purpose)
        self._context.on_change()

    def on_boot_seen(self, boot_id: str, booted_at: int) -> None:
        """Record a boot of the peer. A new one ends the one before it."""
        if boot_id != self.peer.boot_id and booted_at >= self.peer.booted_at:
            self.end_boot()
            self.peer.boot_id, self.peer.booted_at = boot_id, booted_at
            self.peer.holds_publishes = False
        if boot_id == self.peer.boot_id:
            self.peer.has_boot_ended = False

    def end_boot(self) -> None:
        """Drop the links, and report once that the peer's process is gone."""
        self.drop_links()
        if not self.peer.has_boot_ended:
            self.peer.has_boot_ended = True
            self._tasks.notify(self._context.on_gone, self.peer)

    def drop_links(self) -> None:
        """Drop the control link, and with it the data links."""
        if self.peer.control is not None:
            self.peer.control.connection.drop()

    def drop_data_links(self) -> None:
        for connection in list(self.peer.data_links.values()):
            connection.drop()

    def check_silence(self, seconds: float) -> None:
        """Count `seconds` of this node's running time, and drop links that were silent too long."""
        peer, timeout = self.peer, self.peer.timing.silence_timeout
        silence = peer.control.connection.add_silence(seconds) if peer.control else 0
        data_silence = self._add_data_silence(seconds)
        if silence > timeout:
            _log.warning("Node %r has been silent for %.1f s.", peer.name, timeout)
            self.drop_links()
        elif peer.holds_publishes and silence >= peer.timing.grace_period:
            peer.absences += not peer.is_silent
            peer.is_silent = True
            if min(silence, data_silence) > peer.timing.failover_timeout:
                self._fail_over()
        for purpose, connection in list(peer.data_links.items()):
            # A data link has no heartbeats, but those of the control link say what was sent on it.
            sent_bytes = peer.heartbeat.sent_bytes.get(purpose, math.inf)
            is_input_due = sent_bytes > connection.endpoint.received_bytes
            if connection.add_silence(seconds, is_input_due=is_input_due) > timeout:
                _log.warning("The %s link with node %r is stuck.", purpose, peer.name)
                connection.drop()

    def _add_data_silence(self, seconds: float) -> float:
        """Return for how long the data links, which can crowd out heartbeats, have been silent."""
        received = sum(link.endpoint.received_bytes for link in self.peer.data_links.values())
        if received != self._data_bytes:
            self._data_bytes, self._data_silent_seconds = received, 0
        self._data_silent_seconds += seconds
        return self._data_silent_seconds

    def _fail_over(self) -> None:
        peer = self.peer
        if (replication := peer.data_links.get(REPLICATION)) is not None:
            _log.warning(
                "Replicated queues go on without node %r, which has been silent for %.1f s.",
                peer.name,
                peer.timing.failover_timeout,
            )
            replication.drop()
            self._data_bytes -= replication.endpoint.received_bytes
        if peer.has_snapshot:  # Publishes here wait for it, and it is read only without a link.
            self.drop_links()

    def _is_paused(self) -> bool:
        return self._context.routing_lease.pause_reason is not None

    def _attach_control_link(self, connection: PeerConnection, greeting: Greeting) -> None:
        peer, context = self.peer, self._context
        self.drop_links()
        self.on_boot_seen(greeting.boot_id, max(greeting.booted_at, peer.booted_at))
        peer.control = ControlLink(
            connection,
            peer_name=peer.name,
            peer=peer,
            topics=context.topics,
            mirror=context.mirror,
            tasks=self._tasks,
        )
        peer.heard_at, peer.dial_error = self._tasks.now(), ""
        peer.closed_last_link = peer.refuses_connections = False
        peer.seems_dead = peer.stopped_routing = False
        connection.attach(peer.control, lambda: self._on_control_link_ended(connection))
        _log.info("Node %r is up.", peer.name)
        self._tasks.notify(context.on_up, peer)
        if peer.control is not None:
            peer.control.send(INITIAL_STATE_SENT, EMPTY_BODY)

    def _attach_data_link(self, connection: PeerConnection, purpose: str) -> None:
        peer, host = self.peer, self._tasks.host
        if purpose in peer.data_links:
            peer.data_links[purpose].drop()
        if host.is_halted():
            connection.drop()
            return
        host.scheduler.read_clock()
        peer.data_links[purpose] = connection
        connection.endpoint.sent_bytes = 0  # The receiver does not count the handshake either.
        receiver = self._context.receiver_factories[purpose](peer.name, connection)
        connection.attach(receiver, lambda: self._on_data_link_ended(purpose))

    def _on_control_link_ended(self, connection: PeerConnection) -> None:
        peer, context = self.peer, self._context
        peer.control, peer.heartbeat, peer.has_initial_state = None, Heartbeat(), False
        peer.is_silent, peer.absences, peer.absences_caught_up = False, 0, 0
        peer.grant.interrupt()
        peer.closed_last_link = connection.was_closed_by_peer
        self.drop_data_links()
        if not context.routing_lease.is_leaving:
            _log.warning("Node %r is down.", peer.name)
        self._tasks.notify(context.on_down, peer)
        peer.redial.fire()
        context.on_change()

    def _on_data_link_ended(self, purpose: str) -> None:
        del self.peer.data_links[purpose]
        self.peer.redial.fire()
        self._context.on_change()

    async def _keep_dialling(self) -> None:
        peer, delay = self.peer, _REDIAL_SECONDS_MIN
        while True:
            if (purpose := self._purpose_to_dial()) is None:
                delay = _REDIAL_SECONDS_MIN
                await peer.redial.until(self._purpose_to_dial)
                await asyncio.sleep(_REDIAL_SECONDS_MIN)  # In case a link keeps breaking.
                continue
            await self._dial(purpose)
            if self._purpose_to_dial() != purpose:
                continue
            await asyncio.sleep(_REDIAL_SECONDS_MIN)
            await peer.redial.wait(delay)
            delay_max = peer.timing.retry_interval
            is_joining = self._tasks.now() - peer.seen_live_at < delay_max
            delay = _REDIAL_SECONDS_MIN if is_joining else min(2 * delay, delay_max)

    def _purpose_to_dial(self) -> str | None:
        if not self.peer.is_up:
            return CONTROL if self._is_dialer else PROBE
        return self.missing_data_link() if self._is_dialer else None

    async def _dial(self, purpose: str) -> None:
        peer, record = self.peer, self.peer.record
        is_refused, problem = False, ""
        try:
            connection, greeting = await self._context.dialer.dial(
                record.host, record.port, peer.name, purpose
            )
        except ConnectionRefusedError:
            is_refused, problem = True, "nothing listens there"
        except LinkError as error:
            problem = str(error)
        else:
            with contextlib.suppress(LinkError):
                if purpose != PROBE:
                    self.check_greeting(greeting)
                    self.attach(connection, greeting)
                    return
            connection.drop()
        if not peer.is_up and record is peer.record:
            peer.refuses_connections, peer.dial_error = is_refused, problem
            self._context.on_change()
