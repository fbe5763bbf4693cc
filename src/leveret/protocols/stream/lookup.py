"""Finds a stream by its name for a client, and checks the names that the client gives."""

from leveret.broker.access.permissions import READ, WRITE
from leveret.broker.errors import access_refused, describe, precondition_failed
from leveret.broker.session.client import Client
from leveret.broker.stream.state import StreamState
from leveret.message.table import to_bytes
from leveret.protocols.stream.codec.codes import Code, StreamError

_NAME_BYTES_MAX = 255


def find_stream(client: Client, name: str, right: str) -> StreamState:
    """Return a stream to which the client has that right. A queue of another type is no stream."""
    client.require_permission(right, "queue", name)
    return existing_stream(client, name)


def existing_stream(client: Client, name: str) -> StreamState:
    queue = client.vhost.queues.get(name)
    if queue is None or queue.deleted or not isinstance(queue.stream, StreamState):
        detail = f"no {describe('stream', name[:_NAME_BYTES_MAX], client.vhost.name)}"
        raise StreamError(Code.STREAM_DOES_NOT_EXIST, detail)
    return queue.stream


def require_read_or_write(client: Client, name: str) -> None:
    user, vhost = client.user, client.vhost.name
    if not any(user.has_permission(right, vhost, name) for right in (READ, WRITE)):
        raise access_refused(f"user '{user.name}' may neither read nor write '{name}'")


def require_reference(reference: str) -> None:
    """Check the name of a publisher, of a stored offset or of a group."""
    data = to_bytes(reference)
    if len(data) > _NAME_BYTES_MAX or data.decode(errors="replace") != reference:
        raise precondition_failed(f"a name may have {_NAME_BYTES_MAX} bytes, in UTF-8")
