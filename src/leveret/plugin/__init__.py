"""The public interface for plugins.

A plugin is an entry point in the group `leveret.plugins`. It names a function that takes a
`Registry`.
"""

from leveret.broker.errors import RefusalError, access_refused, not_found, precondition_failed
from leveret.plugin.authentication import Account, Authenticator, Credentials, Permissions
from leveret.plugin.channels import Channel, Delivery
from leveret.plugin.exchanges import Binding, ExchangeType
from leveret.plugin.messages import Message
from leveret.plugin.peers import Peers
from leveret.plugin.protocols import Connection, Link, Peer, Ports
from leveret.plugin.registry import Registry
from leveret.plugin.runtime import Request, Runtime

__all__ = [
    "Account",
    "Authenticator",
    "Binding",
    "Channel",
    "Connection",
    "Credentials",
    "Delivery",
    "ExchangeType",
    "Link",
    "Message",
    "Peer",
    "Peers",
    "Permissions",
    "Ports",
    "RefusalError",
    "Registry",
    "Request",
    "Runtime",
    "access_refused",
    "not_found",
    "precondition_failed",
]
