"""Puts a stream in service. Only a node that has one imports this, and with it the 1.0 codec."""

from collections.abc import Callable

from leveret.broker.queue.queue import Queue
from leveret.broker.stream.local_stream import LocalStream
from leveret.broker.stream.stream import Stream


def start_stream(queue: Queue, place: Callable[[Queue], None]) -> None:
    """Give a queue its `Stream`, and lead it from here unless `place` finds it another node."""
    stream = Stream(queue)
    place(queue)
    if queue.is_local():
        stream.open_own_log()
        LocalStream(stream).start()
