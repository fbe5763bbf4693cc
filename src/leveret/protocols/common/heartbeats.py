"""Heartbeats, and noticing that a peer has gone."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.runtime.future import do_nothing
from leveret.runtime.scheduler import NEVER, Scheduler, Timer

_PROBE_MS: Final = 1000


@final
class Heartbeats:
    def __init__(
        self, scheduler: Scheduler, output: OutputBuffer, silent: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._output = output
        self._silent = silent
        self._beat_ms: i64 = 0
        self._tick_ms: i64 = 0
        self._silent_ticks_max: i64 = 0
        self.silent_ticks: i64 = 0
        self.is_reading = True  # While the socket is not read, silence means nothing.
        self._ticker = Timer(scheduler, self._tick, steady=True)
        self._beater = Timer(scheduler, self._beat, steady=True)
        self._prober = Timer(scheduler, self._probe, steady=True)

    def send_heartbeats(self, interval_ms: i64) -> None:
        """So that the peer hears something in every interval. With 0, none."""
        self._beat_ms = (interval_ms + 1) // 2
        if interval_ms:
            self._beater.set(self._scheduler.now_ms + self._beat_ms)

    def expect_input(self, tick_ms: i64, silent_ticks_max: i64) -> None:
        """Give the peer up after that many whole ticks of silence. With a tick of 0, never.

        Ticks are counted, not time, so that a broker that was itself stalled blames no client.
        """
        self._tick_ms, self._silent_ticks_max = tick_ms, silent_ticks_max
        if tick_ms:
            self._ticker.set(self._scheduler.now_ms + tick_ms)

    def set_blocked(self, blocked: bool) -> None:
        """A socket that is not read shows no end. Writing to one that has ended fails."""
        self._prober.set(self._scheduler.now_ms + _PROBE_MS if blocked else NEVER)

    def stop(self) -> None:
        self._ticker.close()
        self._beater.close()
        self._prober.close()
        self._silent = do_nothing

    def _tick(self) -> None:
        is_frozen = self._output.is_backed_up() and not self._output.has_progressed()
        self.silent_ticks = self.silent_ticks + 1 if self.is_reading or is_frozen else 0
        if self.silent_ticks > self._silent_ticks_max:
            self._silent()
        else:
            self._ticker.set(self._scheduler.now_ms + self._tick_ms)

    def _beat(self) -> None:
        self._output.keep_alive()
        self._beater.set(self._scheduler.now_ms + self._beat_ms)

    def _probe(self) -> None:
        if not self.is_reading:
            self._output.keep_alive()
        self.set_blocked(True)
