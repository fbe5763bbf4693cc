"""Reads when the server's certificates expire, which the `ssl` module reports only for a peer."""

from datetime import datetime
from pathlib import Path


def read_expiry_times(path: Path) -> list[datetime]:
    """Return the expiry of each certificate in a PEM file. Raise `ValueError` if it has none."""
    from cryptography import x509  # Importing it would slow the start of every broker.

    try:
        certificates = x509.load_pem_x509_certificates(path.read_bytes())
    except x509.InvalidVersion as error:
        raise ValueError(error) from None
    return [certificate.not_valid_after_utc for certificate in certificates]
