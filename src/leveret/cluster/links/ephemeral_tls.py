"""TLS for links that leave the host, where the operator has given no certificates.

No authority vouches for the listener's certificate. The handshake does, by the cluster's secret.
"""

import contextlib
import os
import ssl
from collections.abc import Iterator
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from leveret.cluster.tls import fingerprint


class EphemeralTls:
    """Its key lasts as long as the process, and touches no disk."""

    def __init__(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        name, now = x509.Name.from_rfc4514_string("CN=leveret"), datetime.now(UTC)
        certificate = (
            x509.CertificateBuilder()
            .subject_name(name)  # Nobody reads its names or dates.
            .issuer_name(name)
            .not_valid_before(now)
            .not_valid_after(now)
            .serial_number(x509.random_serial_number())
            .public_key(key.public_key())
            .sign(key, SHA256())
        )
        self.fingerprint = fingerprint(certificate.public_bytes(Encoding.DER))

        self.as_listener = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.as_listener.num_tickets = 0
        key_text = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        with _piped(certificate.public_bytes(Encoding.PEM)) as chain, _piped(key_text) as key_path:
            self.as_listener.load_cert_chain(chain, key_path)

        self.as_dialer = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.as_dialer.check_hostname = False
        self.as_dialer.verify_mode = ssl.CERT_NONE
        self.as_dialer.minimum_version = self.as_listener.minimum_version = ssl.TLSVersion.TLSv1_3


@contextlib.contextmanager
def _piped(text: bytes) -> Iterator[str]:
    """`ssl` loads only from a path."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{reading}"
