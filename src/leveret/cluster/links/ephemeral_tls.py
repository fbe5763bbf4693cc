"""TLS for links that leave the host, when the operator has given no certificates.

No authority vouches for the listener's certificate. The handshake does, with the cluster's secret.
"""

import contextlib
import os
import ssl
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from leveret.cluster.tls import fingerprint


class EphemeralTls:
    """TLS contexts with a self-signed certificate, whose key never touches a disk."""

    @cached_property
    def dialer_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context

    @cached_property
    def listener_credentials(self) -> tuple[ssl.SSLContext, bytes]:
        """The listener's context, and the fingerprint of its certificate."""
        key = ec.generate_private_key(ec.SECP256R1())
        name, now = x509.Name.from_rfc4514_string("CN=leveret"), datetime.now(UTC)
        certificate = (
            x509.CertificateBuilder()
            .subject_name(name)  # Nobody reads the names or the dates.
            .issuer_name(name)
            .not_valid_before(now)
            .not_valid_after(now)
            .serial_number(x509.random_serial_number())
            .public_key(key.public_key())
            .sign(key, SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0
        with (
            _as_path(certificate.public_bytes(Encoding.PEM)) as certificate_path,
            _as_path(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())) as path,
        ):
            context.load_cert_chain(certificate_path, keyfile=path)
        return context, fingerprint(certificate.public_bytes(Encoding.DER))


@contextlib.contextmanager
def _as_path(text: bytes) -> Iterator[str]:
    """Yield the path of a pipe that holds `text`, since `ssl` loads keys only from a path."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb"):
        with open(write_end, "wb") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{read_end}"
