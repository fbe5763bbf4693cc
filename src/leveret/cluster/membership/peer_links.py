"""Keeps the links with one peer open, and notices when it falls silent or dies.

Of two nodes, the one with the lower name dials. The other only probes, while it has no link.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from leveret.cluster.errors import LinkError
from leveret.cluster.links.connection import PeerConnection, Receiver
from leveret.cluster.links.control import EMPTY_BODY, ControlLink, Topic
from leveret.cluster.links.handshake import CONTROL, PROBE, Greeting
from leveret.cluster.links.listener import NotReadyError, PeerListener
from leveret.cluster.membership.peer import Heartbeat, Peer
from leveret.cluster.membership.routing_lease import RoutingLease
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.tasks import Tasks
from leveret.protocols.common.link import Link

INITIAL_STATE_SENT = "members.introduced"

ReceiverFactory = Callable[
    [str, Link], Receiver
]  # Given the name of a node, and a new stream to it.

_REDIAL_SECONDS_MIN = 0.02

_log = logging.getLogger("leveret.cluster")


@dataclass
class LinkContext:
    """What the contacts with all peers share."""

    local_name: str
    listener: PeerListener
    mirror: MetadataMirror
    routing_lease: RoutingLease
    tasks: Tasks
    on_change: Callable[[], None]  # Something that heartbeats or decisions depend on.
    topics: dict[str, Topic] = field(default_factory=dict)
    receiver_factories: dict[str, ReceiverFactory] = field(default_factory=dict)  # By purpose.
    on_up: list[Callable[[Peer], None]] = field(default_factory=list)
    on_down: list[Callable[[Peer], None]] = field(default_factory=list)
    on_gone: list[Callable[[Peer], None]] = field(default_factory=list)


class PeerLinks:
    def __init__(self, peer: Peer, board: LinkContext) -> None:
        self.peer = peer
        self._board = board
        self._dials = board.local_name < peer.name
        self._dialling: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._dialling = self._board.tasks.spawn(self._keep_dialling())

    def stop_dialling(self) -> None:
        if self._dialling is not None:
            self._dialling.cancel()

    def missing_data_link(self) -> str | None:
        """The purpose of one that both ends are ready for."""
        if not self.peer.is_serving or self._board.routing_lease.pause_reason is not None:
            return None
        return next(
            (each for each in self._board.receiver_factories if each not in self.peer.data_links),
            None,
        )

    def check_greeting(self, greeting: Greeting) -> None:
        peer, board = self.peer, self._board
        if greeting.purpose == CONTROL:
            if greeting.boot_id != peer.boot_id and greeting.booted_at < peer.booted_at:
                raise LinkError(f"a later process has joined as node {peer.name!r}")
        elif greeting.purpose not in board.receiver_factories:
            raise LinkError(f"there is no link for {greeting.purpose!r}")
        elif (
            greeting.boot_id != peer.boot_id
            or not peer.has_initial_state
            or board.routing_lease.pause_reason
        ):
            raise NotReadyError("it is not ready for that link")

    def attach(self, stream: PeerConnection, greeting: Greeting) -> None:
        if stream.is_lost:
            return
        if greeting.purpose == CONTROL:
            self._take_control(stream, greeting)
        else:
            self._take_stream(stream, greeting.purpose)
        self._board.on_change()

    def on_boot_seen(self, boot_id: str, booted_at: int) -> None:
        if boot_id != self.peer.boot_id and booted_at >= self.peer.booted_at:
            self.end_boot()
            self.peer.boot_id, self.peer.booted_at = boot_id, booted_at
        if boot_id == self.peer.boot_id:
            self.peer.is_gone = False

    def end_boot(self) -> None:
        self.drop_links()
        if not self.peer.is_gone:
            self.peer.is_gone = True
            self._board.tasks.notify(self._board.on_gone, self.peer)

    def drop_links(self) -> None:
        if self.peer.control is not None:
            self.peer.control.connection.drop()

    def drop_data_links(self) -> None:
        for stream in list(self.peer.data_links.values()):
            stream.drop()

    def check_silence(self, seconds: float) -> None:
        """That much time has passed in which this node's own loop was running."""
        peer, limit = self.peer, self.peer.timing.silence_timeout
        if peer.control and peer.control.connection.add_silence(seconds) > limit:
            _log.warning("Node %r has been silent for %.1f s.", peer.name, limit)
            self.drop_links()
        for purpose, stream in list(peer.data_links.items()):
            # It has no heartbeats of its own, but the control link tells what should have come.
            is_due = (
                peer.heartbeat.sent_bytes.get(purpose, math.inf) > stream.endpoint.received_bytes
            )
            if stream.add_silence(seconds, is_due) > limit:
                _log.warning("The %s link with node %r is stuck.", purpose, peer.name)
                stream.drop()

    def _take_control(self, stream: PeerConnection, greeting: Greeting) -> None:
        peer, board = self.peer, self._board
        self.drop_links()
        self.on_boot_seen(greeting.boot_id, max(greeting.booted_at, peer.booted_at))
        peer.control = ControlLink(stream, peer.name, peer, board.topics, board.mirror, board.tasks)
        peer.heard_at, peer.dial_error = time.monotonic(), ""
        peer.closed_last_link = peer.refuses_connections = peer.is_dead = peer.has_withdrawn = False
        stream.attach(peer.control, lambda: self._control_ended(stream))
        _log.info("Node %r is up.", peer.name)
        board.tasks.notify(board.on_up, peer)
        if peer.control is not None:
            peer.control.send(INITIAL_STATE_SENT, EMPTY_BODY)

    def _take_stream(self, stream: PeerConnection, purpose: str) -> None:
        peer, board = self.peer, self._board
        if purpose in peer.data_links:
            peer.data_links[purpose].drop()
        if board.tasks.host.is_halted():
            stream.drop()
            return
        board.tasks.host.scheduler.read_clock()
        peer.data_links[purpose] = stream
        stream.endpoint.sent_bytes = 0  # The other end does not count the handshake either.
        receiver = board.receiver_factories[purpose](peer.name, stream)
        stream.attach(receiver, lambda: self._stream_ended(purpose))

    def _control_ended(self, stream: PeerConnection) -> None:
        peer, board = self.peer, self._board
        peer.control, peer.heartbeat, peer.has_initial_state = None, Heartbeat(), False
        peer.grant.interrupt()
        peer.closed_last_link = stream.was_closed_by_peer
        self.drop_data_links()
        if not board.routing_lease.has_left:
            _log.warning("Node %r is down.", peer.name)
        board.tasks.notify(board.on_down, peer)
        peer.redial.fire()
        board.on_change()

    def _stream_ended(self, purpose: str) -> None:
        del self.peer.data_links[purpose]
        self.peer.redial.fire()
        self._board.on_change()

    async def _keep_dialling(self) -> None:
        peer, delay = self.peer, _REDIAL_SECONDS_MIN
        while True:
            if (purpose := self._wanted()) is None:
                delay = _REDIAL_SECONDS_MIN
                await peer.redial.until(self._wanted)
                await asyncio.sleep(_REDIAL_SECONDS_MIN)  # In case a link keeps breaking.
                continue
            await self._dial(purpose)
            if self._wanted() != purpose:
                continue
            await asyncio.sleep(_REDIAL_SECONDS_MIN)
            await peer.redial.wait(delay)
            is_joining = time.monotonic() - peer.seen_live_at < peer.timing.retry_interval
            delay = (
                _REDIAL_SECONDS_MIN if is_joining else min(2 * delay, peer.timing.retry_interval)
            )

    def _wanted(self) -> str | None:
        if not self.peer.is_up:
            return CONTROL if self._dials else PROBE
        return self.missing_data_link() if self._dials else None

    async def _dial(self, purpose: str) -> None:
        peer, record = self.peer, self.peer.record
        refuses, problem = False, ""
        try:
            stream, greeting = await self._board.listener.dial(
                record.host, record.port, peer.name, purpose
            )
        except ConnectionRefusedError:
            refuses, problem = True, "nothing listens there"
        except LinkError as error:
            problem = str(error)
        else:
            with contextlib.suppress(LinkError):
                if purpose != PROBE:
                    self.check_greeting(greeting)
                    self.attach(stream, greeting)
                    return
            stream.drop()
        if not peer.is_up and record is peer.record:
            peer.refuses_connections, peer.dial_error = refuses, problem
            self._board.on_change()
