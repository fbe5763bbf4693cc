"""Frames that wait for the broker, while the rest of their connection goes on.

A link holds its transfers while its queues or an alarm push back, and a session holds all of its
frames while an `attach` is carried out. A connection that holds too much stops reading.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.link import Link
from leveret.protocols.common.connection import OPEN, WORK_PER_TURN, BaseConnection
from leveret.runtime.future import Future

_FRAME_OVERHEAD_BYTES: Final = 48
_CONNECTION_BYTES_MAX: Final = 32 << 20
_CONNECTION_BYTES_SHARE: Final = 256 << 10  # What it may hold even if the node's budget is used.


def _ignore(frame: bytes) -> None:
    pass


class HoldingConnection(BaseConnection):
    """The part of a connection that keeps track of its `FrameHolder`s."""

    def __init__(self, broker: Broker, link: Link) -> None:
        super().__init__(broker, link)
        self.holders: dict[FrameHolder, None] = {}  # Those that wait, or still have frames.
        self.ready_holders: dict[FrameHolder, None] = {}  # Those whose wait is over.
        self.held_bytes: i64 = 0

    def is_waiting(self) -> bool:
        return len(self.holders) > 0

    def holds_too_much(self) -> bool:
        return self.held_bytes > _CONNECTION_BYTES_SHARE and (
            self.held_bytes > _CONNECTION_BYTES_MAX or not self.broker.held_frame_budget.has_room(0)
        )

    def replay_held_frames(self) -> bool:
        """Handle the frames whose wait is over. Return False if some must wait for a later turn."""
        while self.ready_holders:
            holder = next(iter(self.ready_holders))
            while holder.is_ready() and self.state == OPEN:
                if self.work >= WORK_PER_TURN or self.output.is_backed_up():
                    return False
                holder.replay_next()
            self.ready_holders.pop(holder, None)
        return True


@final
class FrameHolder:
    """The frames of one link or session that have arrived since it began to wait."""

    def __init__(self, connection: HoldingConnection, replay: Callable[[bytes], None]) -> None:
        self._connection = connection
        self._replay = replay
        self.is_holding = False  # If so, new frames must be passed to `hold`.
        self.size: i64 = 0
        # Set while what it holds may belong to a transaction, whose commit must wait for this.
        self.commit_blocker: Future | None = None
        self._frames: deque[bytes] | None = None
        self._awaited: Future[object] | None = None
        self._caught_up: Future | None = None

    def wait_for(self, future: Future[object] | None) -> None:
        """Hold later frames until `future` is done."""
        if future is not None and not future.done:
            self._awaited, self.is_holding = future, True
            self._connection.holders[self] = None
            future.then(self._wake)

    def hold(self, frame: bytes) -> deque[bytes]:
        """Keep a frame, and return all that are held."""
        if self._frames is None:
            self._frames = deque()
        self._frames.append(frame)
        self._count(len(frame) + _FRAME_OVERHEAD_BYTES)
        return self._frames

    def postpone(self, future: Future, frame: bytes) -> None:
        """Handle the current frame again once `future` is done, before all others."""
        self.wait_for(future)
        self.hold(frame).rotate(1)

    def frames(self) -> list[bytes]:
        return [] if self._frames is None else list(self._frames)

    def caught_up(self) -> Future:
        """Return a future that is done when nothing is held or awaited."""
        if not self.is_holding:
            return Future(done=True)
        if self._caught_up is None:
            self._caught_up = Future()
        return self._caught_up

    def block_commits(self) -> None:
        if self.commit_blocker is None:
            self.commit_blocker = Future()

    def unblock_commits(self) -> None:
        blocker, self.commit_blocker = self.commit_blocker, None
        if blocker is not None:
            blocker.resolve()

    def is_ready(self) -> bool:
        return self.is_holding and self._awaited is None

    def replay_next(self) -> None:
        """Handle the oldest frame, or stop holding if there is none."""
        if self._frames:
            frame = self._frames.popleft()
            self._count(-len(frame) - _FRAME_OVERHEAD_BYTES)
            self._replay(frame)
        else:
            self._stop_holding()

    def close(self) -> None:
        """Drop the frames, and break the reference cycle with their link or session."""
        if self._awaited is not None:
            self._awaited.remove_callback(self._wake)
        self._awaited, self._replay = None, _ignore
        self._count(-self.size)
        self._stop_holding()

    def _stop_holding(self) -> None:
        caught_up, self._caught_up = self._caught_up, None
        self.is_holding, self._frames = False, None
        self._connection.holders.pop(self, None)
        self.unblock_commits()
        if caught_up is not None:
            caught_up.resolve()

    def _wake(self) -> None:
        if self._awaited is not None and self._awaited.done:
            self._awaited = None
            self._connection.ready_holders[self] = None
            self._connection.wake()

    def _count(self, size: i64) -> None:
        self.size += size
        self._connection.held_bytes += size
        self._connection.broker.held_frame_budget.used += size
