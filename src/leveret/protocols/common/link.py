"""What a connection needs of its socket."""

from typing import Protocol

from leveret.broker.endpoint import Endpoint


class Link(Protocol):
    endpoint: Endpoint

    def write(self, parts: list[bytes | memoryview]) -> int:
        """Returns how many bytes still wait. When none is left, the connection is `drained`."""

    def set_reading(self, reading: bool) -> None: ...

    def close(self) -> None:
        """After what has been written. The connection's `lost` follows."""

    def abort(self) -> None: ...
