"""Recognizes an etcd that is set up so that its JSON gateway can never answer."""

import asyncio
import contextlib
import ssl
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

_NO_GATEWAY = (
    "it has no JSON gateway; if this is etcd's client port, start etcd with --enable-grpc-gateway,"
    " or put 'enable-grpc-gateway: true' in its configuration file"
)
_NO_CLIENT_AUTH = (
    "its certificate lacks the extended key usage clientAuth, which etcd's JSON gateway needs to"
    " connect to etcd itself; issue it for both serverAuth and clientAuth"
)


async def setup_problem(url: str, status: int, body: bytes, tls: ssl.SSLContext | None) -> str:
    """Return what the operator must change, or "" if this answer shows no such thing."""
    if status == 404 and body.startswith(b"404 page not found"):
        return _NO_GATEWAY
    # The words for the gateway's own failed connection vary, even from one request to the next.
    is_disconnected = status == 503 and b"connection" in body
    if is_disconnected and tls and url.startswith("https:") and await _lacks_client_auth(url, tls):
        return _NO_CLIENT_AUTH
    return ""


async def _lacks_client_auth(url: str, tls: ssl.SSLContext) -> bool:
    address = urlsplit(url)
    with contextlib.suppress(OSError, ValueError, x509.ExtensionNotFound):
        _, writer = await asyncio.open_connection(address.hostname, address.port or 443, ssl=tls)
        encoded = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        writer.transport.abort()
        extensions = x509.load_der_x509_certificate(encoded).extensions
        usages = extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        return ExtendedKeyUsageOID.CLIENT_AUTH not in usages
    return False
