"""A shovel does no more than whoever defined it could.

An administrator can grant themself any right, so theirs has all, and outlives them. Another's acts
as that user, with the rights of the moment. Nor may it borrow what the broker's process has: its
files, or its place on loopback, from which `guest` is let in.
"""

from collections.abc import Container, Iterator

from leveret.broker.access.permissions import CONFIGURE, READ, WRITE
from leveret.broker.access.users import GUEST, User
from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.records import ParameterRecord
from leveret.broker.session.client import Client
from leveret.client.uri import Uri
from leveret.plugins.shovel.declaring import BUFFER_QUEUE_RIGHTS, buffer_queue_of
from leveret.plugins.shovel.definition import Definition, ShovelEnd


def require_allowed(definition: Definition, set_by: str | None) -> None:
    """What does not depend on the rights of the moment."""
    if set_by is None:
        raise precondition_failed(
            "it was stored before Leveret ran shovels, so it is not known whose rights it has;"
            " set it again to start it"
        )
    for end, uri in _uris(definition) if set_by else ():
        if uri.names_files():
            problem = "name a file"
        elif is_passwordless_local(uri) and uri.user not in (None, set_by):
            problem = "act as another user without a password"
        elif not is_passwordless_local(uri) and (uri.user or GUEST) == GUEST:
            problem = "log in as guest"
        else:
            continue
        key = f"{end.side}-uri"
        raise precondition_failed(f"only an administrator's {key} may {problem}").at(key)


def require_rights(
    broker: Broker,
    definition: Definition,
    setter: User,
    record: ParameterRecord,
    vhosts: Container[str],
) -> None:
    """Refuses now what would fail later. It would not, once an administrator had imported it."""
    set_by = record.set_by or ""
    for end, uri in _uris(definition):
        if not uri.host and uri.vhost not in vhosts:
            refusal = precondition_failed(f"{end.side}-uri: no vhost '{uri.vhost}'")
            raise refusal.because("not_found", kind="vhost", name=uri.vhost).at(f"{end.side}-uri")
        if not set_by or not is_passwordless_local(uri):
            continue
        if acting_user(broker, uri, set_by) is not setter:
            raise precondition_failed(f"{end.side}-uri needs a user and a password")
        client = Client(broker.vhosts[uri.vhost], setter)
        if end is definition.source:
            kind = "exchange" if end.queue is None else "queue"
            client.require_permission(READ, kind, end.queue or end.exchange or "")
            if own_queue := buffer_queue_of(definition, record, broker):
                _require_buffer_queue_rights(client, own_queue)
        elif end.queue is not None or end.exchange is not None:
            client.require_permission(WRITE, "exchange", end.exchange or "")


def acting_user(broker: Broker, uri: Uri, set_by: str) -> User | None:
    """For a trusted URI. None if the broker has no such user."""
    name = uri.user or set_by
    return broker.users.by_name.get(name) if name else broker.users.local_operator


def is_passwordless_local(uri: Uri) -> bool:
    """Whether it gets in with no password."""
    return not uri.host and uri.password is None


def _require_buffer_queue_rights(client: Client, name: str) -> None:
    try:
        for right in (WRITE, READ) if name in client.vhost.queues else (CONFIGURE, WRITE, READ):
            client.require_permission(right, "queue", name)
    except RefusalError as refusal:
        raise refusal.with_detail(f"{refusal.detail}; {BUFFER_QUEUE_RIGHTS}") from None


def _uris(definition: Definition) -> Iterator[tuple[ShovelEnd, Uri]]:
    return ((end, uri) for end in (definition.source, definition.destination) for uri in end.uris)
