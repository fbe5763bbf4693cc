"""Bearer tokens, which replace a password for some hours so that a browser need not store it."""

import hashlib
import secrets
from dataclasses import dataclass, replace

from leveret.broker.access.users import User

LIFE_MS = 12 * 3600 * 1000
PER_USER_MAX = 32
_TOKENS_MAX = 10_000


@dataclass(frozen=True)
class _Grant:
    """What a token allows: whose it is, from where it may be used, and until when."""

    user: User
    password_hashes: tuple[str, ...]  # The token is valid while the user has one of these.
    is_loopback: bool
    expires_at_ms: int


class Tokens:
    """The issued tokens. They are kept only in memory, so a restart revokes them all."""

    def __init__(self) -> None:
        self._grants: dict[bytes, _Grant] = {}  # By the token's digest, the oldest first.

    def issue(self, user: User, is_loopback: bool, expires_at_ms: int) -> str:
        own = [key for key, grant in self._grants.items() if grant.user.name == user.name]
        if len(own) >= PER_USER_MAX:
            del self._grants[own[0]]
        elif len(self._grants) >= _TOKENS_MAX:
            del self._grants[next(iter(self._grants))]
        token = secrets.token_urlsafe(32)
        grant = _Grant(user, (user.record.password_hash,), is_loopback, expires_at_ms)
        self._grants[_digest(token)] = grant
        return token

    def holder(self, token: str, is_loopback: bool, now_ms: int) -> User | None:
        """Return a valid token's user. One who was deleted has no tags, and can do nothing."""
        grant = self._grants.get(_digest(token))
        if grant is None or grant.expires_at_ms <= now_ms:
            return None
        # A login that only loopback may make, such as guest's, must not be carried elsewhere.
        if grant.is_loopback and not is_loopback:
            return None
        return grant.user if grant.user.record.password_hash in grant.password_hashes else None

    def extend_to(self, token: str, password_hash: str) -> None:
        """Keep a token valid under the password that its user is about to be given."""
        if (grant := self._grants.get(_digest(token))) is not None:
            hashes = grant.user.record.password_hash, password_hash
            self._grants[_digest(token)] = replace(grant, password_hashes=hashes)

    def revoke(self, token: str) -> None:
        self._grants.pop(_digest(token), None)


def _digest(token: str) -> bytes:
    """Hash a token, so that the duration of a lookup reveals nothing about it."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
