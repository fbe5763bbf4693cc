"""Applies a changed consumer timeout to the deliveries that the node's sessions already hold.

It visits every session, since a queue cannot list all who hold its messages: those include a `get`
and a cancelled consumer.
"""

from collections.abc import Iterable
from typing import final

from leveret.broker.session.client import Client
from leveret.broker.session.session import sessions_of
from leveret.runtime.future import next_turn
from leveret.runtime.scheduler import Scheduler


@final
class TimeoutReview:
    """Makes one pass over the sessions, for any number of changes before the pass begins."""

    def __init__(self, scheduler: Scheduler, clients: Iterable[Client]) -> None:
        self._scheduler = scheduler
        self._clients = clients
        self._is_requested = False
        self._is_running = False

    def request(self) -> None:
        self._is_requested = True
        if not self._is_running:
            self._is_running = True
            self._scheduler.spawn(self._run())

    async def _run(self) -> None:
        while self._is_requested:
            await next_turn()
            self._is_requested = False
            began_ms = self._scheduler.now_ms
            for client in list(self._clients):
                for session in sessions_of(client):
                    await session.review_timeouts()
                    if self._scheduler.has_used_time_slice(began_ms):
                        await next_turn()
                        began_ms = self._scheduler.now_ms
        self._is_running = False
