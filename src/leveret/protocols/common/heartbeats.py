"""Sending heartbeats, and noticing that a peer has gone silent."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.runtime.future import do_nothing
from leveret.runtime.scheduler import NEVER, Scheduler, Timer

_PROBE_MS: Final = 1000


@final
class Heartbeats:
    """The timers that keep one connection alive, and that give up on a silent peer."""

    def __init__(
        self, scheduler: Scheduler, output: OutputBuffer, on_timeout: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._output = output
        self._on_timeout = on_timeout
        self._send_interval_ms: i64 = 0
        self._tick_ms: i64 = 0
        self._silent_ticks_max: i64 = 0
        self.silent_ticks: i64 = 0
        self.is_reading = True  # While the socket is not read, silence means nothing.
        self._tick_timer = Timer(scheduler, self._tick, steady=True)
        self._send_timer = Timer(scheduler, self._send, steady=True)
        self._probe_timer = Timer(scheduler, self._probe, steady=True)

    def send_heartbeats(self, interval_ms: i64) -> None:
        """Make sure that the peer hears something in every interval. An interval of 0 is off."""
        self._send_interval_ms = (interval_ms + 1) // 2
        if interval_ms:
            self._send_timer.set(self._scheduler.now_ms + self._send_interval_ms)

    def expect_input(self, tick_ms: i64, silent_ticks_max: i64) -> None:
        """Give up on the peer after that many whole ticks of silence. A tick of 0 is off.

        This counts ticks rather than time, so that no client is blamed for a broker's stall.
        """
        self._tick_ms, self._silent_ticks_max = tick_ms, silent_ticks_max
        if tick_ms:
            self._tick_timer.set(self._scheduler.now_ms + tick_ms)

    def set_blocked(self, blocked: bool) -> None:
        """Probe the peer with heartbeats while an alarm blocks it.

        The close of a socket that is not being read goes unnoticed, but a write to it fails.
        """
        self._probe_timer.set(self._scheduler.now_ms + _PROBE_MS if blocked else NEVER)

    def stop(self) -> None:
        self._tick_timer.close()
        self._send_timer.close()
        self._probe_timer.close()
        self._on_timeout = do_nothing

    def _tick(self) -> None:
        is_stuck = self._output.is_backed_up() and not self._output.has_progressed()
        self.silent_ticks = self.silent_ticks + 1 if self.is_reading or is_stuck else 0
        if self.silent_ticks > self._silent_ticks_max:
            self._on_timeout()
        else:
            self._tick_timer.set(self._scheduler.now_ms + self._tick_ms)

    def _send(self) -> None:
        self._output.keep_alive()
        self._send_timer.set(self._scheduler.now_ms + self._send_interval_ms)

    def _probe(self) -> None:
        if not self.is_reading:
            self._output.keep_alive()
        self.set_blocked(True)
