"""A manual node that is sent many frames at once, and counts its reads from disk."""

from pika import spec

from leveret.storage.limits import StorageLimits
from tests.broker.queue.model.client import Client
from tests.support.manual import ManualNode
from tests.support.wire import method_frame

_FRAMES_PER_READ = 2000


class CountingNode(ManualNode):
    def __init__(self, **limits):
        super().__init__(StorageLimits(reserve_bytes=16, **limits))
        self.client = Client(self)
        self.files_opened = 0  # A read opens its file once, on another thread.
        self.bytes_read = 0
        self._open, self.disk.open = self.disk.open, self._count_and_open

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def declare(self, name, **arguments):
        table = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
        self.client.call(1, spec.Queue.Declare(queue=name, durable=True, arguments=table))

    def ready(self, name):
        return self.broker.vhosts["/"].queues[name].ready()

    def send(self, frames, per_read=_FRAMES_PER_READ):
        """Leaves what the broker answers unread."""
        for start in range(0, len(frames), per_read):
            self.client.feed(b"".join(frames[start : start + per_read]))
            self.host.settle()

    def cast(self, methods):
        self.send([method_frame(1, method) for method in methods])

    def reads_of(self, action):
        before = self.files_opened
        action()
        return self.files_opened - before

    def _count_and_open(self, name, create=False):
        self.files_opened += not create
        file = self._open(name, create)
        read = file.read

        def count_and_read(offset, length):
            self.bytes_read += length
            return read(offset, length)

        file.read = count_and_read
        return file
