"""Heartbeats, and noticing that a peer has gone."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.amqp.output import Output
from leveret.runtime.pending import do_nothing
from leveret.runtime.scheduler import NEVER, Scheduler, Timer

# Counted in ticks of half an interval rather than in time, so that a broker that was itself
# stalled does not blame its clients.
_SILENT_TICKS_MAX: Final = 5
_PROBE_MS: Final = 1000


@final
class Liveness:
    def __init__(self, scheduler: Scheduler, output: Output, silent: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._output = output
        self._silent = silent
        self._tick_ms: i64 = 0
        self.silent_ticks: i64 = 0
        self.listening = True  # While the socket is not read, silence means nothing.
        self._ticker = Timer(scheduler, self._tick)
        self._prober = Timer(scheduler, self._probe)

    def start(self, heartbeat_ms: i64) -> None:
        self._tick_ms = heartbeat_ms // 2
        if heartbeat_ms:
            self._ticker.set(self._scheduler.now_ms + self._tick_ms)

    def set_blocked(self, blocked: bool) -> None:
        """A socket that is not read shows no end. Writing to one that has ended fails."""
        self._prober.set(self._scheduler.now_ms + _PROBE_MS if blocked else NEVER)

    def stop(self) -> None:
        self._ticker.retire()
        self._prober.retire()
        self._silent = do_nothing

    def _tick(self) -> None:
        is_frozen = self._output.is_backed_up() and not self._output.has_progressed()
        self.silent_ticks = self.silent_ticks + 1 if self.listening or is_frozen else 0
        if self.silent_ticks > _SILENT_TICKS_MAX:
            self._silent()
            return
        self._output.keep_alive()
        self._ticker.set(self._scheduler.now_ms + self._tick_ms)

    def _probe(self) -> None:
        if not self.listening:
            self._output.keep_alive()
        self.set_blocked(True)
