"""A loopback proxy that can hold back what it carries, as a network that drops packets does."""

import asyncio
import contextlib
import socket
import threading


class Network:
    """Runs proxies on a thread. `blocked` holds (sender, receiver) pairs of names."""

    def __init__(self):
        self.blocked = set()
        self.recording = None  # A bytearray, for all that is carried.
        self._hides_closes = False
        self._loop = asyncio.new_event_loop()
        self._changed = asyncio.Event()
        self._servers, self._writers = [], set()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def proxy(self, name, port, caller):
        """A port that leads to `port`. `caller(first_bytes)` names whoever has connected."""
        listening = socket.create_server(("127.0.0.1", 0))

        async def serve(reader, writer):
            await self._serve(name, port, caller, reader, writer)

        self._servers.append(self._run(asyncio.start_server(serve, sock=listening)))
        return listening.getsockname()[1]

    def block(self, pairs):
        self._run(self._set(self.blocked | set(pairs)))

    def unblock(self, pairs):
        self._run(self._set(self.blocked - set(pairs)))

    def heal(self, hides_closes=False):
        """What was held back is delivered now, and if so wished, not that its sender gave up."""
        self._hides_closes = hides_closes
        self._run(self._set(set()))

    def reset(self):
        """End every connection, and lose what was held back."""
        self._run(self._abort())

    def close(self):
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _set(self, blocked):
        self.blocked = blocked
        self._changed.set()
        self._changed.clear()

    async def _abort(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _close(self):
        for server in self._servers:
            server.close()
        await self._abort()
        await self._set(set())
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=1)

    async def _serve(self, name, port, caller, reader, writer):
        writers = [writer]
        self._writers.add(writer)
        with contextlib.suppress(OSError):
            first = b""
            while (sender := caller(first)) is None and (more := await reader.read(1 << 16)):
                first += more
            await self._passage(sender, name)
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            writers.append(far_writer)
            self._writers.add(far_writer)
            far_writer.write(first)
            await asyncio.gather(
                self._carry(sender, name, reader, far_writer),
                self._carry(name, sender, far_reader, writer),
            )
        for each in writers:
            each.close()
            self._writers.discard(each)

    async def _carry(self, sender, receiver, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 18):
                await self._passage(sender, receiver)
                if self.recording is not None:
                    self.recording += data
                writer.write(data)
                await writer.drain()
        await self._passage(sender, receiver)
        if not self._hides_closes:
            writer.close()

    async def _passage(self, sender, receiver):
        while (sender, receiver) in self.blocked:
            await self._changed.wait()
