"""A client for the line-based protocols that the tests' plugins serve."""

import socket

from tests.support.waiting import DEADLINE_S


class Lines:
    """A client of a protocol that is made of lines."""

    def __init__(self, port, tls=None):
        self._socket = socket.create_connection(("127.0.0.1", port), DEADLINE_S)
        if tls is not None:
            self._socket = tls.wrap_socket(self._socket, server_hostname="127.0.0.1")
        self._file = self._socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self._socket.close()

    def send(self, line):
        self._socket.sendall(line.encode() + b"\n")

    def read(self):
        """Return the next line, or None once the broker has closed the connection."""
        try:
            return self._file.readline().decode().strip() or None
        except ConnectionResetError:
            return None

    def ask(self, line):
        self.send(line)
        return self.read()
