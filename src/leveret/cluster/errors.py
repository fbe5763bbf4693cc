"""The errors of the cluster, its metadata store and its links."""

import os
import socket
import ssl


class ClusterError(Exception):
    """This node cannot be in the cluster. The text tells the operator what to fix, in one line."""


class MetadataError(Exception):
    """A request to the metadata store failed. This class itself means that nothing changed."""


class LeaseEndedError(MetadataError):
    """The request named a lease that has expired or been revoked."""


class CompactedError(MetadataError):
    """The store has discarded the history that a watch asked for."""


class MetadataUnavailableError(MetadataError):
    """The store did not answer. A write that `may_have_applied` can take effect at any time."""

    def __init__(self, problem: str, *, may_have_applied: bool = False) -> None:
        super().__init__(problem)
        self.may_have_applied = may_have_applied


class MetadataSetupError(MetadataUnavailableError):
    """TLS failed, or the gateway is unusable, on every server. Retrying will not help."""


class LinkError(Exception):
    """A link to a peer could not be opened, or the peer broke the protocol."""


class PeerDownError(Exception):
    """The link to a peer is down. The peer may or may not have handled the call."""

    def __init__(self, name: str) -> None:
        super().__init__(f"node '{name}' is down")
        self.name = name


def describe_socket_error(error: BaseException) -> str:
    """Return a few words that tell an operator why a socket failed."""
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
