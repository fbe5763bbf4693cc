"""HTTP connections: how many, how long they may keep us waiting, and what is logged of them."""

import asyncio
import logging
import select
from typing import Any, cast

from aiohttp import web

from leveret.broker.access.logins import Login

PATIENCE_SECONDS = 60.0


def has_peer(transport: asyncio.BaseTransport) -> bool:
    """Asks the kernel too, which knows of a close before the loop does."""
    if transport.is_closing():
        return False
    poll = select.poll()  # It reports a reset without being asked.
    poll.register(transport.get_extra_info("socket").fileno(), getattr(select, "POLLRDHUP", 0))
    return not poll.poll(0)


class Sockets:
    def __init__(self, open_max: int, patience_seconds: float = PATIENCE_SECONDS) -> None:
        self.open_max = open_max
        self.patience_seconds = patience_seconds
        self.open: set[HttpSocket] = set()
        self.awaited: dict[HttpSocket, asyncio.TimerHandle] = {}  # The longest wait is first.
        # aiohttp quotes a request that it cannot parse, and with it perhaps a password.
        self.muted_log = logging.Logger("muted", logging.CRITICAL + 1)


class HttpSocket(web.RequestHandler):
    """Is cut off if the peer takes too long over a request's head, or stops reading an answer."""

    def __init__(self, server: web.Server, sockets: Sockets, is_private: bool) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            logger=sockets.muted_log,
            access_log=cast(Any, None),
            auto_decompress=False,
            tcp_keepalive=not is_private,
        )
        self.is_private = is_private
        self.login: Login | None = None  # While it waits to be decided.
        self._sockets = sockets
        self._link: asyncio.Transport | None = None  # aiohttp forgets its own on closing.
        self._is_answering = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._link = cast(asyncio.Transport, transport)
        sockets = self._sockets
        sockets.open.add(self)
        self._await_peer()
        if len(sockets.open) > sockets.open_max and not self.is_private:
            next(iter(sockets.awaited)).abort()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_peer()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._is_answering:
            self._stop_waiting()

    def begin_answer(self) -> None:
        self._is_answering = True
        self._stop_waiting()

    def end_answer(self) -> None:
        self._is_answering = False
        self._await_peer()

    def abort(self) -> None:
        if self._link is not None:
            self._link.abort()
        self._forget()

    def _await_peer(self) -> None:
        self._stop_waiting()
        if self._link is not None:
            later = asyncio.get_running_loop().call_later
            self._sockets.awaited[self] = later(self._sockets.patience_seconds, self.abort)

    def _stop_waiting(self) -> None:
        if timer := self._sockets.awaited.pop(self, None):
            timer.cancel()

    def _forget(self) -> None:
        if self.login is not None:
            self.login.abandoned = True
        self._link = None
        self._sockets.open.discard(self)
        self._stop_waiting()
