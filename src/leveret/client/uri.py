"""An AMQP URI, with RabbitMQ's query parameters. No error quotes one: it may hold a password."""

import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from leveret.broker.errors import precondition_failed

_PORTS = {"amqp": 5672, "amqps": 5671}
_FILES = ("cacertfile", "certfile", "keyfile")
_HEARTBEAT_SECONDS = 10
_CONNECT_MS = 30_000


@dataclass(frozen=True)
class Uri:
    shown: str  # Without its credentials and its query.
    host: str  # Empty for this broker.
    port: int
    is_secure: bool
    vhost: str
    user: str | None
    password: str | None = field(repr=False)
    heartbeat_seconds: int
    connect_seconds: float
    is_external: bool  # It logs in by its certificate.
    query: dict[str, str] = field(repr=False)

    def names_files(self) -> bool:
        return any(name in self.query for name in _FILES)

    def server_name(self) -> str:
        name = self.query.get("server_name_indication", "disable")
        return self.host if name == "disable" else name

    def load_tls(self) -> ssl.SSLContext:
        """Blocks. Raises `OSError` or `ValueError`."""
        query = self.query
        context = ssl.create_default_context(cafile=query.get("cacertfile"))
        # From Python 3.13 on, the default refuses many a private authority that others take.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if query.get("verify") == "verify_none":
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if "certfile" in query:  # Given no password at all, OpenSSL would ask the terminal.
            context.load_cert_chain(
                query["certfile"], query.get("keyfile"), query.get("password", "")
            )
        return context


def parse_uri(text: str, key: str) -> Uri:
    try:
        parts = urlsplit(text)
        port = parts.port
        # An unescaped / ? or # in a password would turn the start of it into the host.
        is_valid = "@" not in parts.path + parts.query + parts.fragment
        is_valid &= parts.scheme in _PORTS and text.lower().startswith(f"{parts.scheme}://")
        is_valid &= "/" not in parts.path[1:] and (port is None or bool(parts.hostname))
    except ValueError:
        is_valid = False
    if not is_valid:
        raise precondition_failed(
            f"{key} must look like amqp://user:password@host:port/vhost, amqps://... or amqp://,"
            " with special characters percent-encoded"
        ).because("invalid_uri")
    query, vhost = dict(parse_qsl(parts.query)), unquote(parts.path[1:]) or "/"
    mechanism = query.get("auth_mechanism", "plain").lower()
    if len(vhost.encode()) > 255:
        raise precondition_failed(f"the vhost in {key} may have 255 bytes")
    if mechanism not in ("plain", "amqplain", "external"):
        raise precondition_failed(f"auth_mechanism in {key} must be plain or external")
    if query.get("verify", "verify_peer") not in ("verify_peer", "verify_none"):
        raise precondition_failed(f"verify in {key} must be verify_peer or verify_none")
    is_secure = parts.scheme == "amqps" and bool(parts.hostname)
    if not is_secure and (mechanism == "external" or any(name in query for name in _FILES)):
        raise precondition_failed(f"{key} names a certificate, which needs amqps:// and a host")
    return Uri(
        shown=f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}",
        host=parts.hostname or "",
        port=_PORTS[parts.scheme] if port is None else port,
        is_secure=is_secure,
        vhost=vhost,
        user=unquote(parts.username) if parts.username else None,
        password=parts.password and unquote(parts.password, errors="surrogateescape"),
        heartbeat_seconds=_number(query, "heartbeat", key, _HEARTBEAT_SECONDS, 65535),
        connect_seconds=(_number(query, "connection_timeout", key, 0, 10**9) or _CONNECT_MS) / 1000,
        is_external=mechanism == "external",
        query=query,
    )


def _number(query: dict[str, str], name: str, key: str, default: int, most: int) -> int:
    text = query.get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) <= most):
        raise precondition_failed(f"{name} in {key} must be a whole number up to {most}")
    return int(text)
