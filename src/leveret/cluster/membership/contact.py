"""Keeps the links with one peer open, and notices when it falls silent or dies.

Of two nodes, the one with the lower name dials. The other only probes, while it has no link.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from leveret.cluster.errors import LinkError
from leveret.cluster.etcd.mirror import Mirror
from leveret.cluster.links.control import NOTHING, ControlLink, Topic
from leveret.cluster.links.door import Door, NotNowError
from leveret.cluster.links.handshake import CONTROL, PROBE, TRAFFIC, Greeting
from leveret.cluster.links.stream import Line, Stream
from leveret.cluster.membership.peer import Heartbeat, Peer
from leveret.cluster.membership.standing import Standing
from leveret.cluster.tasks import Tasks
from leveret.wire.link import Link

INTRODUCED = "members.introduced"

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
    connect_traffic: Callable[[str, Link], Line] | None = None
    on_up: list[Callable[[Peer], None]] = field(default_factory=list)
    on_down: list[Callable[[Peer], None]] = field(default_factory=list)
    on_gone: list[Callable[[Peer], None]] = field(default_factory=list)


class _Silence:
    """Adds up the time in which a stream brought nothing although this node was listening."""

    def __init__(self) -> None:
        self._received = -1
        self._seconds = 0.0

    def add(self, stream: Stream, seconds: float, is_due: bool = True) -> float:
        received = stream.endpoint.received_bytes
        self._seconds = self._seconds + seconds if is_due and received == self._received else 0
        self._received = received
        return self._seconds


class Contact:
    def __init__(self, peer: Peer, board: Switchboard) -> None:
        self.peer = peer
        self._board = board
        self._dials = board.name < peer.name
        self._control_silence = self._traffic_silence = _Silence()
        self._traffic_offset = 0  # The bytes of its handshake.
        self._dialling: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._dialling = self._board.tasks.spawn(self._keep_dialling())

    def stop_dialling(self) -> None:
        if self._dialling is not None:
            self._dialling.cancel()

    def traffic_bytes(self) -> int:
        traffic = self.peer.traffic
        return -1 if traffic is None else traffic.endpoint.sent_bytes - self._traffic_offset

    def lacks_traffic(self) -> bool:
        return self.peer.traffic is None and self._may_carry_traffic() and self.peer.is_serving

    def require_welcome(self, greeting: Greeting) -> None:
        peer = self.peer
        if greeting.purpose == CONTROL:
            if greeting.boot_id != peer.boot_id and greeting.booted_at < peer.booted_at:
                raise LinkError(f"a later process has joined as node {peer.name!r}")
        elif greeting.purpose != TRAFFIC:
            raise LinkError(f"there is no link for {greeting.purpose!r}")
        elif greeting.boot_id != peer.boot_id or not self._may_carry_traffic():
            raise NotNowError("not ready for traffic")

    def take(self, stream: Stream, greeting: Greeting) -> None:
        if stream.is_lost:
            return
        if greeting.purpose == CONTROL:
            self._take_control(stream, greeting)
        else:
            self._take_traffic(stream)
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

    def drop_traffic(self) -> None:
        if self.peer.traffic is not None:
            self.peer.traffic.drop()

    def listen(self, seconds: float) -> None:
        """That much time has passed in which this node's own loop was running."""
        peer, limit = self.peer, self.peer.timing.silence
        if peer.control and self._control_silence.add(peer.control.stream, seconds) >= limit:
            _log.warning("Node %r has been silent for %.1f s.", peer.name, limit)
            self.drop_links()
        if (traffic := peer.traffic) is not None:
            # It has no heartbeats of its own, but the control link tells what should have come.
            is_due = not 0 <= peer.said.traffic_bytes <= traffic.endpoint.received_bytes
            if self._traffic_silence.add(traffic, seconds, is_due and traffic.is_reading) >= limit:
                _log.warning("The traffic link with node %r is stuck.", peer.name)
                traffic.drop()

    def _may_carry_traffic(self) -> bool:
        board = self._board
        is_ready = self.peer.is_introduced and board.standing.paused is None
        return is_ready and board.connect_traffic is not None

    def _take_control(self, stream: Stream, greeting: Greeting) -> None:
        peer, board = self.peer, self._board
        self.drop_links()
        self.note_boot(greeting.boot_id, max(greeting.booted_at, peer.booted_at))
        peer.control = ControlLink(stream, peer.name, peer, board.topics, board.mirror, board.tasks)
        peer.heard_at, peer.problem = time.monotonic(), ""
        peer.hung_up = peer.refuses = peer.is_dead = peer.has_withdrawn = False
        self._control_silence = _Silence()
        stream.hand_over(peer.control, lambda: self._control_ended(stream))
        _log.info("Node %r is up.", peer.name)
        board.tasks.tell(board.on_up, peer)
        if peer.control is not None:
            peer.control.send(INTRODUCED, NOTHING)

    def _take_traffic(self, stream: Stream) -> None:
        peer, board = self.peer, self._board
        self.drop_traffic()
        if board.tasks.loop.is_halted():
            stream.drop()
            return
        assert board.connect_traffic is not None
        self._traffic_offset, self._traffic_silence = stream.endpoint.sent_bytes, _Silence()
        board.tasks.loop.scheduler.read_clock()
        peer.traffic = stream
        stream.hand_over(board.connect_traffic(peer.name, stream), self._traffic_ended)

    def _control_ended(self, stream: Stream) -> None:
        peer, board = self.peer, self._board
        peer.control, peer.said, peer.is_introduced = None, Heartbeat(), False
        peer.hung_up = stream.was_closed_by_peer
        self.drop_traffic()
        if not board.standing.has_left:
            _log.warning("Node %r is down.", peer.name)
        board.tasks.tell(board.on_down, peer)
        peer.redial.fire()
        board.changed()

    def _traffic_ended(self) -> None:
        self.peer.traffic = None
        self.peer.redial.fire()
        self._board.changed()

    async def _keep_dialling(self) -> None:
        peer, delay = self.peer, _REDIAL_SECONDS_MIN
        while True:
            if (purpose := self._wanted()) is None:
                delay = _REDIAL_SECONDS_MIN
                await peer.redial.until(self._wanted)
                continue
            await self._dial(purpose)
            await asyncio.sleep(_REDIAL_SECONDS_MIN)
            if self._wanted() == purpose:
                await peer.redial.wait(delay)
            delay = min(2 * delay, peer.timing.heartbeat)

    def _wanted(self) -> str | None:
        if not self.peer.is_up:
            return CONTROL if self._dials else PROBE
        return TRAFFIC if self._dials and self.lacks_traffic() else None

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
