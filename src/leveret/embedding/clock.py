"""Waits until a broker is idle, and advances its clock."""

import asyncio
import time

from leveret.server.node import Node

_IDLE_TIMEOUT_SECONDS = 5.0  # A broker under steady load may never be idle.
_QUIET_ROUNDS = 3  # The loop iterations from a byte in the kernel to a finished turn.
_SPINS_MAX = 16
# A timer fires only once its deadline has passed, and a long queue is swept at intervals.
_GRACE_MS = 25
_EXACT_STEPS = 20_000
_COARSE_STEPS = 1000


async def wait_until_idle(node: Node, seconds: float = _IDLE_TIMEOUT_SECONDS) -> bool:
    """Wait until all that clients have sent has had its effect. Return False on a timeout."""
    deadline = time.monotonic() + seconds
    quiet, spins, received = 0, 0, -1
    while quiet < _QUIET_ROUNDS and time.monotonic() < deadline and not node.host.is_halted():
        spins += 1
        awaits_thread = node.host.scheduler.jobs_running and spins > _SPINS_MAX
        await asyncio.sleep(0.001 if awaits_thread else 0)
        before, received = (
            received,
            sum(socket.endpoint.received_bytes for socket in node.sockets.open),
        )
        quiet = quiet + 1 if before == received and node.host.scheduler.is_idle() else 0
    return quiet == _QUIET_ROUNDS


async def advance(node: Node, duration_ms: int) -> None:
    """Advance the clock from one timer to the next, so that timers set on the way fire on time.

    A message that circles through a short TTL could make the steps endless, so after `_EXACT_STEPS`
    the rest of the time is covered in at most `_COARSE_STEPS`.
    """
    host, scheduler = node.host, node.host.scheduler
    left, steps = duration_ms + _GRACE_MS, 0
    gets_idle = await wait_until_idle(node)
    while left:
        scheduler.read_clock()
        steps += 1
        least = left // max(_EXACT_STEPS + _COARSE_STEPS - steps, 1) if steps > _EXACT_STEPS else 0
        step = min(max(scheduler.next_due_ms() - scheduler.now_ms, least, 0), left)
        if step == left:  # Nothing more is due, so the grace is not needed.
            step = left = max(left - _GRACE_MS, 0)
        host.skip(step)
        left -= step
        gets_idle = (
            await wait_until_idle(node, _IDLE_TIMEOUT_SECONDS if gets_idle else 0.001) and gets_idle
        )
