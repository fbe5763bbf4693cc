"""AMQP URIs, with RabbitMQ's query parameters.

A URI may hold a password, so no error and no `repr` quotes one.
"""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qsl, unquote, urlsplit

AMQP_PORTS = {"amqp": 5672, "amqps": 5671}
STREAM_PORTS = {"rabbitmq-stream": 5552, "rabbitmq-stream+tls": 5551}
DEFAULT_CREDENTIAL = "guest"  # Both the user and the password.
HEARTBEAT_S_MAX = 65535
VHOST_BYTES_MAX = 255

_FILE_PARAMETERS = ("cacertfile", "certfile", "keyfile")
_SASL_MECHANISMS = {"plain": "PLAIN", "external": "EXTERNAL", "anon": "ANONYMOUS", "none": "NONE"}
_HEARTBEAT_S = 10
_CONNECT_TIMEOUT_MS = 30_000


class UriError(ValueError):
    """A URI is invalid."""


class MalformedUriError(UriError):
    """A text does not have the form of a URI at all."""


@dataclass(frozen=True)
class Uri:
    """Where a broker is, and how to log in to it."""

    redacted: str  # The URI without its credentials and its query.
    scheme: str
    host: str  # Empty for the broker that this process runs.
    port: int
    path: str  # Still percent-encoded.
    vhost: str
    user: str | None
    password: str | None = field(repr=False)
    query: dict[str, str] = field(repr=False)
    heartbeat_s: int | None = None  # None accepts the broker's proposal.
    connect_timeout_s: float = _CONNECT_TIMEOUT_MS / 1000
    mechanism: str = "PLAIN"  # Or EXTERNAL, for a certificate. AMQP 1.0 has ANONYMOUS and NONE too.

    @property
    def is_secure(self) -> bool:
        return self.scheme in ("amqps", "https", "rabbitmq-stream+tls") and bool(self.host)

    def credentials(self) -> tuple[str, str]:
        """Return the user and the password, or the default for either."""
        user = DEFAULT_CREDENTIAL if self.user is None else self.user
        return user, DEFAULT_CREDENTIAL if self.password is None else self.password

    def names_files(self) -> bool:
        return any(name in self.query for name in _FILE_PARAMETERS)

    def server_name(self) -> str:
        """Return the name to request with SNI and to verify in the broker's certificate."""
        name = self.query.get("server_name_indication", "disable")
        return self.host if name == "disable" else name

    def load_tls(self) -> ssl.SSLContext:
        """Build the TLS context that the query describes.

        This reads files, so it blocks. It raises `OSError` or `ValueError`.
        """
        query = self.query
        context = default_tls_context(query.get("cacertfile"))
        if query.get("verify") == "verify_none":
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if "certfile" in query:
            passphrase = query.get("password", "")  # Given None, OpenSSL would ask the terminal.
            context.load_cert_chain(query["certfile"], query.get("keyfile"), passphrase)
        return context


def default_tls_context(ca_file: str | None) -> ssl.SSLContext:
    """Return a context that trusts the authorities in `ca_file`, or else the system's."""
    context = ssl.create_default_context(cafile=ca_file)
    # From Python 3.13 on, strict checking refuses many private authorities that other clients take.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def split_uri(text: str, default_ports: Mapping[str, int]) -> Uri | None:
    """Split a URI into its parts, without interpreting its query.

    Return None if it is malformed, or if its scheme is not a key of `default_ports`.
    """
    try:
        parts = urlsplit(text)
        port = parts.port
    except ValueError:
        return None
    # An unescaped / ? or # in a password would turn the start of that password into the host.
    if parts.scheme not in default_ports or "@" in parts.path + parts.query + parts.fragment:
        return None
    if port is not None and not parts.hostname:
        return None
    return Uri(
        redacted=f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}",
        scheme=parts.scheme,
        host=parts.hostname or "",
        port=default_ports[parts.scheme] if port is None else port,
        path=parts.path,
        vhost=_unquote(parts.path[1:]) or "/",
        user=parts.username and _unquote(parts.username),
        password=parts.password and _unquote(parts.password),
        query=dict(parse_qsl(parts.query)),
    )


def parse_uri(text: str, key: str) -> Uri:
    """Parse the URI in a runtime parameter, with all of RabbitMQ's query parameters.

    Raise a `UriError` that names `key` if the URI is invalid.
    """
    uri = split_uri(text, AMQP_PORTS)
    if uri is None or "/" in uri.path[1:] or not text.lower().startswith(f"{uri.scheme}://"):
        raise MalformedUriError(
            f"{key} must look like amqp://user:password@host:port/vhost, amqps://... or amqp://,"
            " with special characters percent-encoded"
        )
    query, vhost = uri.query, _as_utf8(uri.vhost)
    mechanism = query.get("auth_mechanism", "plain").lower()
    if len(vhost.encode()) > VHOST_BYTES_MAX:
        raise UriError(f"the vhost in {key} may have {VHOST_BYTES_MAX} bytes")
    if mechanism not in ("plain", "amqplain", "external"):
        raise UriError(f"auth_mechanism in {key} must be plain or external")
    if query.get("verify", "verify_peer") not in ("verify_peer", "verify_none"):
        raise UriError(f"verify in {key} must be verify_peer or verify_none")
    # Without a host no socket is used, so files are ignored. Tools add them to every URI.
    if not uri.is_secure and (mechanism == "external" or (uri.host and uri.names_files())):
        raise UriError(f"{key} names a certificate, which needs amqps:// and a host")

    def number(name: str, *, default: int, maximum: int) -> int:
        digits = query.get(name, str(default))
        if digits.isascii() and digits.isdigit() and len(digits) < 12 and int(digits) <= maximum:
            return int(digits)
        raise UriError(f"{name} in {key} must be a whole number up to {maximum}")

    heartbeat_s = number("heartbeat", default=_HEARTBEAT_S, maximum=HEARTBEAT_S_MAX)
    timeout_ms = number("connection_timeout", default=0, maximum=10**9) or _CONNECT_TIMEOUT_MS
    return replace(
        uri,
        vhost=vhost,
        user=_as_utf8(uri.user) if uri.user else None,
        heartbeat_s=heartbeat_s if uri.host else 0,  # Without a socket, nothing can go silent.
        connect_timeout_s=timeout_ms / 1000,
        mechanism="EXTERNAL" if mechanism == "external" else "PLAIN",
    )


def for_amqp10(uri: Uri, key: str) -> Uri:
    """Apply the query parameters that only RabbitMQ's AMQP 1.0 client has."""
    sasl, hostname = uri.query.get("sasl", uri.mechanism).lower(), uri.query.get("hostname", "")
    if sasl not in _SASL_MECHANISMS:
        raise UriError(f"sasl in {key} must be plain, external, anon or none")
    if sasl == "external" and not uri.is_secure:
        raise UriError(f"{key} names a certificate, which needs amqps:// and a host")
    if hostname.startswith("vhost:"):
        uri = replace(uri, vhost=hostname.removeprefix("vhost:"))
    if len(uri.vhost.encode()) > VHOST_BYTES_MAX:
        raise UriError(f"the vhost in {key} may have {VHOST_BYTES_MAX} bytes")
    return replace(uri, mechanism=_SASL_MECHANISMS[sasl]) if uri.host else uri


def _unquote(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def _as_utf8(name: str) -> str:
    """Replace bytes that are not UTF-8, since the name may be shown in JSON."""
    return name.encode(errors="surrogateescape").decode(errors="replace")
