"""When certificates expire. The `ssl` module tells that only of a peer's."""

import base64
import re
from datetime import UTC, datetime

_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")
_VERSION_TAG = 0xA0
_TWO_DIGIT_YEAR_TAG = 0x17


def expiry_times(pem: bytes) -> list[datetime]:
    """Raises `ValueError` unless it holds certificates."""
    try:
        times = [_expiry(base64.b64decode(found)) for found in _PEM.findall(pem)]
    except IndexError:
        times = []
    if not times:
        raise ValueError("no certificate")
    return times


def _expiry(der: bytes) -> datetime:
    """RFC 5280, section 4.1: the validity follows the serial number, algorithm and issuer."""
    signed = _elements(_elements(der)[0][1])[0][1]
    fields = [content for tag, content in _elements(signed) if tag != _VERSION_TAG]
    tag, text = _elements(fields[3])[1]
    if tag == _TWO_DIGIT_YEAR_TAG:
        text = (b"19" if text >= b"50" else b"20") + text
    return datetime.strptime(text.decode(), "%Y%m%d%H%M%SZ").replace(tzinfo=UTC)


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    elements, at = [], 0
    while at < len(der):
        tag, length, at = der[at], der[at + 1], at + 2
        if length & 0x80:
            width = length & 0x7F
            length, at = int.from_bytes(der[at : at + width]), at + width
        elements.append((tag, der[at : at + length]))
        at += length
    return elements
