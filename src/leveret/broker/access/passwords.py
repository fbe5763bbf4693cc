"""Password hashes: Argon2id, and RabbitMQ's salted digests, which import and export unchanged."""

import base64
import binascii
import hashlib
import hmac
import os

from leveret.broker.errors import precondition_failed

ARGON2 = "leveret_password_hashing_argon2id"
SHA256 = "rabbit_password_hashing_sha256"
SHA512 = "rabbit_password_hashing_sha512"
MD5 = "rabbit_password_hashing_md5"

_DIGESTS = {SHA256: "sha256", SHA512: "sha512", MD5: "md5"}
_SALT_BYTES = 4
_ARGON2_SALT_BYTES = 16
_ARGON2_HASH_BYTES = 32


def is_slow(algorithm: str) -> bool:
    """Return whether hashing takes so long that it must run on a thread."""
    return algorithm == ARGON2


def hash_password(algorithm: str, password: bytes) -> str:
    """Return a new salt followed by the digest, in base 64, as RabbitMQ does."""
    return _hash(algorithm, os.urandom(_salt_bytes(algorithm)), password)


def verify_password(algorithm: str, password_hash: str, password: bytes) -> bool:
    salt = base64.b64decode(password_hash)[: _salt_bytes(algorithm)]
    return bool(password_hash) and hmac.compare_digest(
        base64.b64decode(_hash(algorithm, salt, password)), base64.b64decode(password_hash)
    )


def require_valid_hash(algorithm: str, password_hash: str) -> None:
    if algorithm != ARGON2 and algorithm not in _DIGESTS:
        known = ", ".join([*_DIGESTS, ARGON2])
        raise precondition_failed(f"unknown hashing_algorithm '{algorithm}'; known are {known}")
    try:
        length = len(base64.b64decode(password_hash, validate=True))
    except (binascii.Error, ValueError):
        raise precondition_failed("password_hash is not base 64") from None
    if algorithm == ARGON2 and length not in (0, _ARGON2_SALT_BYTES + _ARGON2_HASH_BYTES):
        raise precondition_failed(f"password_hash has the wrong length for {ARGON2}")


def _salt_bytes(algorithm: str) -> int:
    return _ARGON2_SALT_BYTES if algorithm == ARGON2 else _SALT_BYTES


def _hash(algorithm: str, salt: bytes, password: bytes) -> str:
    if algorithm == ARGON2:
        from argon2.low_level import Type, hash_secret_raw  # Imported late, for a quick start.

        # 19 MiB and two passes. They are fixed, so that no imported hash can ask for more.
        digest = hash_secret_raw(password, salt, 2, 19 << 10, 1, _ARGON2_HASH_BYTES, Type.ID)
    else:
        digest = hashlib.new(_DIGESTS[algorithm], salt + password).digest()
    return base64.b64encode(salt + digest).decode()
