"""Who may log in."""

import hmac
from typing import Final, final

_GUEST: Final = "guest"


@final
class User:
    def __init__(self, name: str) -> None:
        self.name = name


@final
class Access:
    def __init__(self) -> None:
        self._guest = User(_GUEST)

    def authenticate(self, name: str, password: bytes, from_loopback: bool) -> User | str:
        """The user, or why not. The reason is for the log, not for the client."""
        if name != _GUEST or not hmac.compare_digest(password, _GUEST.encode()):
            return "unknown user or wrong password"
        if not from_loopback:
            return "guest may connect from loopback only"
        return self._guest
