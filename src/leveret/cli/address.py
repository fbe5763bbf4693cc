"""Where a broker is and who logs in, from a URL and the environment."""

import os
import socket
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from leveret.cli.errors import CommandError, ExitStatus, cause
from leveret.cli.settings import read_secret_variable

API_PORTS = {"http": 15672, "https": 15671}
AMQP_PORTS = {"amqp": 5672, "amqps": 5671}


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    path: str  # Still percent-encoded.
    query: dict[str, str]
    user: str
    password: str = field(repr=False)
    tls: ssl.SSLContext | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    def connect(self, timeout_s: float | None) -> socket.socket:
        """Straight to the host: no proxy variable is read."""
        try:
            plain = socket.create_connection((self.host, self.port), timeout_s)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self.tls.wrap_socket(plain, server_hostname=self.host) if self.tls else plain
        except (OSError, UnicodeError) as error:
            raise CommandError(f"cannot connect to {self}: {cause(error)}") from None


def parse_address(url: str, ports: dict[str, int], ca_file: str | None) -> Address:
    """No error quotes the URL, which may hold a password."""
    plain, secure = ports
    try:
        parts = urlsplit(url)
        port = parts.port
        # An unescaped / ? or # in a password would turn the start of it into the host.
        is_valid = parts.scheme in ports and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        is_valid = False
    if not is_valid or not parts.hostname:
        raise CommandError(
            f"the URL must look like {plain}://user:password@host:port/ or {secure}://..., "
            "with special characters percent-encoded",
            ExitStatus.USAGE,
        )
    if ca_file and parts.scheme == plain:
        raise CommandError(f"--ca-file needs a URL that starts with {secure}://", ExitStatus.USAGE)
    return Address(
        scheme=parts.scheme,
        host=parts.hostname,
        port=ports[parts.scheme] if port is None else port,
        path=parts.path,
        query=dict(parse_qsl(parts.query)),
        user=_credential(parts.username, "LEVERET_USER"),
        password=_credential(parts.password, "LEVERET_PASSWORD"),
        tls=_trust(ca_file or os.environ.get("LEVERET_CA_FILE"))
        if parts.scheme == secure
        else None,
    )


def _credential(in_url: str | None, name: str) -> str:
    if in_url is None:
        return read_secret_variable(name) or "guest"
    return unquote(in_url, errors="surrogateescape")


def _trust(ca_file: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file or None)
    except OSError as error:
        raise CommandError(
            f"cannot load {ca_file}: {cause(error)}", ExitStatus.BAD_CONFIG
        ) from None
    # From Python 3.13 on, the default refuses many a private authority that other clients take.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
