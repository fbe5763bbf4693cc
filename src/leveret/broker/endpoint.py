from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class TlsInfo:
    version: str
    cipher: str
    subject: str = ""  # These three describe the client's certificate, if it showed one.
    issuer: str = ""
    validity: str = ""


@dataclass(slots=True)
class Endpoint:
    """What is known of a client's connection. The socket and the protocol each fill in theirs."""

    peer_host: str
    peer_port: int
    host: str
    port: int
    is_loopback: bool
    tls: TlsInfo | None = None
    certificate_name: str | None = None  # The user that a verified certificate stands for.
    received_bytes: int = 0
    sent_bytes: int = 0
    abort: Callable[[], None] | None = None  # Cuts the socket, whatever its protocol does.

    protocol: str = ""
    mechanism: str = ""
    client_properties: bytes = b""  # A field table.
    frame_bytes_max: int = 0
    channels_max: int = 0
    heartbeat_seconds: int = 0
    connected_at_ms: int = 0

    def peer(self) -> str:
        return _address(self.peer_host, self.peer_port)

    def name(self) -> str:
        """The name of the connection, as RabbitMQ forms it."""
        return f"{self.peer()} -> {_address(self.host, self.port)}"


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
