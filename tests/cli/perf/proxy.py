"""A loopback proxy that makes a healthy broker look like a faulty one."""

import socket
import struct
import threading
from contextlib import contextmanager, suppress
from itertools import count
from socketserver import BaseRequestHandler, ThreadingTCPServer

from pika import spec

from tests.support.wire import METHOD


def is_method(frame, method_class):
    return frame[0] == METHOD and frame[7:11] == struct.pack(">I", method_class.INDEX)


def _units(source):
    """Yield frames one at a time, except that the three frames of a delivery are joined."""

    def read():
        prefix = source.read(7)
        return prefix and prefix + source.read(int.from_bytes(prefix[3:]) + 1)

    while unit := read():
        yield unit + read() + read() if is_method(unit, spec.Basic.Deliver) else unit


def changing(method_class, change):
    """Make a `tamper` that replaces each frame of one method with `change(number, frame)`."""
    numbers = count()
    return lambda unit: change(next(numbers), unit) if is_method(unit, method_class) else unit


@contextmanager
def proxy(broker_port, tamper, withheld=b""):
    """Run the proxy, and yield its URL.

    `tamper` may change anything that the broker sends, or return None to hang up. The frame
    `withheld` is not forwarded to the broker.
    """

    class Handler(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", broker_port)) as broker:
                for end in (broker, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                upward = threading.Thread(target=self.carry_up, args=[broker])
                upward.start()
                with suppress(OSError), broker.makefile("rb") as source:
                    for changed in map(tamper, _units(source)):
                        if changed is None:
                            break
                        self.request.sendall(changed)
                    self.request.shutdown(socket.SHUT_RDWR)
                upward.join()

        def carry_up(self, broker):
            with suppress(OSError):
                while data := self.request.recv(1 << 16):
                    broker.sendall(data.replace(withheld, b""))
            with suppress(OSError):
                broker.shutdown(socket.SHUT_RDWR)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"amqp://127.0.0.1:{server.server_address[1]}/"
        finally:
            server.shutdown()
            thread.join()
