"""Keeps an answer that is costly to compute, so that frequent requests cannot multiply its cost."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic


class CachedAnswer:
    """The latest answer. Requests that arrive while it is being computed wait for it."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._answer: list[bytes] | None = None
        self._computed_at = 0.0

    async def get(
        self, compute: Callable[[], Awaitable[list[bytes]]], age_seconds_max: float
    ) -> list[bytes]:
        async with self._lock:
            if self._answer is None or monotonic() - self._computed_at >= age_seconds_max:
                self._answer = await compute()
                self._computed_at = monotonic()
            return self._answer
