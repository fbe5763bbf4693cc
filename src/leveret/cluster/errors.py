import os
import socket
import ssl


class ClusterError(Exception):
    """This node cannot be in the cluster. One line that tells the operator what to put right."""


class MetadataError(Exception):
    """etcd refused a request, and changed nothing."""


class LeaseEndedError(MetadataError):
    """The request named a lease that etcd no longer has."""


class MetadataUnavailableError(MetadataError):
    """No answer came. A write that `may_have_applied` can still take effect at any later time."""

    def __init__(self, problem: str, may_have_applied: bool = False) -> None:
        super().__init__(problem)
        self.may_have_applied = may_have_applied


class MetadataTlsError(MetadataUnavailableError):
    """No member could be reached, and waiting will not help."""


class LinkError(Exception):
    """A link could not be opened, or its other end broke the protocol."""


class PeerDownError(Exception):
    """The link is down. A call may or may not have been handled."""

    def __init__(self, name: str) -> None:
        super().__init__(f"node '{name}' is down")
        self.name = name


def describe_socket_error(error: BaseException) -> str:
    """A failure of a socket, in a few words."""
    if isinstance(error, ssl.SSLError):
        reason = getattr(error, "verify_message", None) or error.reason or str(error)
        return f"TLS: {reason.replace('_', ' ').lower()}"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "no such address"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error) if isinstance(error, LinkError) else "the connection was lost"
