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
from leveret.cluster.etcd.mirror import Mirror
from leveret.cluster.links.control import NOTHING, ControlLink, Topic
from leveret.cluster.links.door import Door, NotNowError
from leveret.cluster.links.handshake import CONTROL, PROBE, Greeting
from leveret.cluster.links.stream import Receiver, Stream
from leveret.cluster.membership.peer import Heartbeat, Peer
from leveret.cluster.membership.standing import Standing
from leveret.cluster.tasks import Tasks
from leveret.wire.link import Link

INTRODUCED = "members.introduced"

Connect = Callable[[str, Link], Receiver]  # Given the name of a node, and a new stream to it.

_REDIAL_SECONDS_MIN = 0.02

_log = logging.getLogger("leveret.cluster")


@dataclass
class Switchboard:
    """What the contacts with all peers share."""

    name: str
    door: Door
    mirror: Mirror
    standing: Standing
    tasks: Tasks
    changed: Callable[[], None]  # Something that heartbeats or decisions depend on.
    topics: dict[str, Topic] = field(default_factory=dict)
    carriers: dict[str, Connect] = field(default_factory=dict)  # By purpose.
    on_up: list[Callable[[Peer], None]] = field(default_factory=list)
    on_down: list[Callable[[Peer], None]] = field(default_factory=list)
    on_gone: list[Callable[[Peer], None]] = field(default_factory=list)


class Contact:
    def __init__(self, peer: Peer, board: Switchboard) -> None:
        self.peer = peer
        self._board = board
        self._dials = board.name < peer.name
        self._dialling: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._dialling = self._board.tasks.spawn(self._keep_dialling())

    def stop_dialling(self) -> None:
        if self._dialling is not None:
            self._dialling.cancel()

    def missing_stream(self) -> str | None:
        """The purpose of one that both ends are ready for."""
        if not self.peer.is_serving or self._board.standing.paused is not None:
            return None
        return next((each for each in self._board.carriers if each not in self.peer.streams), None)

    def require_welcome(self, greeting: Greeting) -> None:
        peer, board = self.peer, self._board
        if greeting.purpose == CONTROL:
            if greeting.boot_id != peer.boot_id and greeting.booted_at < peer.booted_at:
                raise LinkError(f"a later process has joined as node {peer.name!r}")
        elif greeting.purpose not in board.carriers:
            raise LinkError(f"there is no link for {greeting.purpose!r}")
        elif greeting.boot_id != peer.boot_id or not peer.is_introduced or board.standing.paused:
            raise NotNowError("it is not ready for that link")

    def take(self, stream: Stream, greeting: Greeting) -> None:
        if stream.is_lost:
            return
        if greeting.purpose == CONTROL:
            self._take_control(stream, greeting)
        else:
            self._take_stream(stream, greeting.purpose)
        self._board.changed()

    def note_boot(self, boot_id: str, booted_at: int) -> None:
        if boot_id != self.peer.boot_id and booted_at >= self.peer.booted_at:
            self.end_boot()
            self.peer.boot_id, self.peer.booted_at = boot_id, booted_at
        if boot_id == self.peer.boot_id:
            self.peer.is_gone = False

    def end_boot(self) -> None:
        self.drop_links()
        if not self.peer.is_gone:
            self.peer.is_gone = True
            self._board.tasks.tell(self._board.on_gone, self.peer)

    def drop_links(self) -> None:
        if self.peer.control is not None:
            self.peer.control.stream.drop()

    def drop_streams(self) -> None:
        for stream in list(self.peer.streams.values()):
            stream.drop()

    def listen(self, seconds: float) -> None:
        """That much time has passed in which this node's own loop was running."""
        peer, limit = self.peer, self.peer.timing.silence
        if peer.control and peer.control.stream.add_silence(seconds) > limit:
            _log.warning("Node %r has been silent for %.1f s.", peer.name, limit)
            self.drop_links()
        for purpose, stream in list(peer.streams.items()):
            # It has no heartbeats of its own, but the control link tells what should have come.
            is_due = peer.said.sent_bytes.get(purpose, math.inf) > stream.endpoint.received_bytes
            if stream.add_silence(seconds, is_due) > limit:
                _log.warning("The %s link with node %r is stuck.", purpose, peer.name)
                stream.drop()

    def _take_control(self, stream: Stream, greeting: Greeting) -> None:
        peer, board = self.peer, self._board
        self.drop_links()
        self.note_boot(greeting.boot_id, max(greeting.booted_at, peer.booted_at))
        peer.control = ControlLink(stream, peer.name, peer, board.topics, board.mirror, board.tasks)
        peer.heard_at, peer.problem = time.monotonic(), ""
        peer.hung_up = peer.refuses = peer.is_dead = peer.has_withdrawn = False
        stream.hand_over(peer.control, lambda: self._control_ended(stream))
        _log.info("Node %r is up.", peer.name)
        board.tasks.tell(board.on_up, peer)
        if peer.control is not None:
            peer.control.send(INTRODUCED, NOTHING)

    def _take_stream(self, stream: Stream, purpose: str) -> None:
        peer, board = self.peer, self._board
        if purpose in peer.streams:
            peer.streams[purpose].drop()
        if board.tasks.loop.is_halted():
            stream.drop()
            return
        board.tasks.loop.scheduler.read_clock()
        peer.streams[purpose] = stream
        stream.endpoint.sent_bytes = 0  # The other end does not count the handshake either.
        receiver = board.carriers[purpose](peer.name, stream)
        stream.hand_over(receiver, lambda: self._stream_ended(purpose))

    def _control_ended(self, stream: Stream) -> None:
        peer, board = self.peer, self._board
        peer.control, peer.said, peer.is_introduced = None, Heartbeat(), False
        peer.cover.interrupt()
        peer.hung_up = stream.was_closed_by_peer
        self.drop_streams()
        if not board.standing.has_left:
            _log.warning("Node %r is down.", peer.name)
        board.tasks.tell(board.on_down, peer)
        peer.redial.fire()
        board.changed()

    def _stream_ended(self, purpose: str) -> None:
        del self.peer.streams[purpose]
        self.peer.redial.fire()
        self._board.changed()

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
            is_joining = time.monotonic() - peer.seen_live_at < peer.timing.heartbeat
            delay = _REDIAL_SECONDS_MIN if is_joining else min(2 * delay, peer.timing.heartbeat)

    def _wanted(self) -> str | None:
        if not self.peer.is_up:
            return CONTROL if self._dials else PROBE
        return self.missing_stream() if self._dials else None

    async def _dial(self, purpose: str) -> None:
        peer, record = self.peer, self.peer.record
        refuses, problem = False, ""
        try:
            stream, greeting = await self._board.door.dial(
                record.host, record.port, peer.name, purpose
            )
        except ConnectionRefusedError:
            refuses, problem = True, "nothing listens there"
        except LinkError as error:
            problem = str(error)
        else:
            with contextlib.suppress(LinkError):
                if purpose != PROBE:
                    self.require_welcome(greeting)
                    self.take(stream, greeting)
                    return
            stream.drop()
        if not peer.is_up and record is peer.record:
            peer.refuses, peer.problem = refuses, problem
            self._board.changed()
