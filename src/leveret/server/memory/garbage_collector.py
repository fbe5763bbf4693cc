"""Keeps Python's cycle collector from stalling the event loop.

A full collection takes time in proportion to the number of queues and connections. So whatever
survives a long one is frozen, and never examined again. That leaks none of the broker's objects,
because they break their own reference cycles when they end.
"""

import gc
import time

_PAUSE_SECONDS_MAX = 0.008
_OLDEST_GENERATION = 2


def keep_pauses_short() -> None:
    began = 0.0

    def watch(phase: str, info: dict[str, int]) -> None:
        nonlocal began
        if phase == "start":
            began = time.thread_time()
        elif (
            info["generation"] == _OLDEST_GENERATION
            and time.thread_time() - began > _PAUSE_SECONDS_MAX
        ):
            gc.freeze()

    gc.freeze()
    gc.set_threshold(5000, 3, 3)
    gc.callbacks.append(watch)
    gc.enable()
