"""Users who are kept somewhere else."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Credentials:
    name: str
    password: str = field(repr=False)
    peer_host: str


@dataclass(frozen=True)
class Permissions:
    """Patterns for the names of queues and exchanges, as in RabbitMQ. "" allows nothing."""

    configure: str = ""
    write: str = ""
    read: str = ""


@dataclass(frozen=True)
class Account:
    """What a user may do, for as long as the connection or the request lasts."""

    permissions: Mapping[str, Permissions]  # By virtual host.
    tags: Sequence[str] = ()


# None leaves the login to the next back end.
Authenticator = Callable[[Credentials], Awaitable[Account | None]]
