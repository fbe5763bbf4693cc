"""The HTTP API as the server sees it."""

import asyncio

from aiohttp import web

from leveret.management.context import Context


class Service:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._runner = web.AppRunner(web.Application(), access_log=None)

    async def start(self) -> None:
        await self._runner.setup()

    async def stop(self) -> None:
        await self._runner.cleanup()

    def protocol(self) -> asyncio.Protocol:
        """For a connection to the HTTP or HTTPS port."""
        assert self._runner.server is not None
        return self._runner.server()

    def private_protocol(self) -> asyncio.Protocol:
        """For a connection to the socket in the data directory: the local operator's."""
        return self.protocol()

    async def import_definitions(self, text: bytes) -> None:
        """Raises `RefusalError`, naming the entry, and then has changed nothing."""
        raise NotImplementedError
