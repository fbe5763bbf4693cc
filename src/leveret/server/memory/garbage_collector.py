"""Keeps the cycle collector from stalling the loop.

A full collection takes time in proportion to the number of queues and connections. So whatever
survives a long one is frozen, and not looked at again. That leaks nothing of the broker's: its
objects break their own cycles when they end.
"""

import gc
import time

_PAUSE_SECONDS_MAX = 0.008
_OLDEST = 2


def keep_pauses_short() -> None:
    began = 0.0

    def watch(phase: str, info: dict[str, int]) -> None:
        nonlocal began
        if phase == "start":
            began = time.thread_time()
        elif info["generation"] == _OLDEST and time.thread_time() - began > _PAUSE_SECONDS_MAX:
            gc.freeze()

    gc.freeze()
    gc.set_threshold(5000, 3, 3)
    gc.callbacks.append(watch)
    gc.enable()
