"""Encrypts and authenticates one value of the metadata store, with AES-256-GCM.

    0xC1, version (1 byte), revision (8), nonce (12), ciphertext, tag (16)

No MessagePack begins with 0xC1, so a plain value is never taken for an encrypted one. The revision
is the newest that the writer knew of. It and the value's key are authenticated too.
"""

import os
from typing import Final

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# The values under these prefixes hold secrets, grant rights, or decide who gets a message.
ENCRYPTED_PREFIXES: Final = (
    "user/",
    "perm/",
    "topicperm/",
    "param/",
    "policy/",
    "bind/",
    "transient/",
)

_MAGIC = b"\xc1\x01"
_HEADER_BYTES = len(_MAGIC) + 8
_NONCE_BYTES = 12


class ValueCipher:
    """Encrypts and decrypts values with a key that derives from the cluster's secret."""

    def __init__(self, secret_key: bytes) -> None:
        self._aead = AESGCM(secret_key)

    def encrypt(self, key: str, plain: bytes, revision: int) -> bytes:
        header, nonce = _MAGIC + revision.to_bytes(8), os.urandom(_NONCE_BYTES)
        return header + nonce + self._aead.encrypt(nonce, plain, _associated_data(header, key))

    def decrypt(self, key: str, value: bytes) -> bytes | None:
        """Return the plain value, or None if it was not encrypted for this key and secret."""
        header, rest = value[:_HEADER_BYTES], value[_HEADER_BYTES:]
        nonce, ciphertext = rest[:_NONCE_BYTES], rest[_NONCE_BYTES:]
        if len(nonce) < _NONCE_BYTES:
            return None
        try:
            return self._aead.decrypt(nonce, ciphertext, _associated_data(header, key))
        except InvalidTag:
            return None


def is_encrypted(value: bytes) -> bool:
    return value.startswith(_MAGIC[:1])


def writers_revision(value: bytes) -> int:
    """Return the newest revision that the writer of an encrypted value knew of."""
    return int.from_bytes(value[len(_MAGIC) : _HEADER_BYTES])


def _associated_data(header: bytes, key: str) -> bytes:
    return header + key.encode(errors="surrogateescape")
