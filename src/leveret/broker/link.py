"""The interface that a connection needs of its socket."""

from typing import Protocol

from leveret.broker.endpoint import Endpoint


class Link(Protocol):
    """The socket to a client or to another node: plain TCP, TLS or a WebSocket."""

    endpoint: Endpoint

    def write(self, parts: list[bytes | memoryview]) -> int:
        """Send bytes, and return how many are still buffered.

        If any are, the connection's `drained` is called once they have been sent.
        """

    def set_reading(self, reading: bool) -> None:
        """Pause or resume reading from the socket."""

    def close(self) -> None:
        """Close the socket after what has been written. The connection's `lost` follows."""

    def abort(self) -> None:
        """Close the socket at once, and drop what is buffered."""
