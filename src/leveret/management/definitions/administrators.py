"""Guards users against changes over HTTP: the last administrator, and protected users."""

from collections.abc import Mapping

from leveret.broker.access.users import ADMINISTRATOR, User, Users
from leveret.broker.errors import precondition_failed
from leveret.broker.records import UserRecord

_PROTECTED_TAG = "protected"


def is_protected(user: User, requester: User) -> bool:
    """Whether a user's tag keeps the requester from changing them. The local operator may."""
    return user.has_tag(_PROTECTED_TAG) and not requester.is_local_operator


def require_unprotected(user: User | None, requester: User) -> None:
    if user is not None and is_protected(user, requester):
        raise precondition_failed(
            "Protected users cannot be modified via the HTTP API; use leveretctl on a node"
        ).because("protected_user", name=user.name)


def require_administrator_left(
    users: Users, requester: User, changes: Mapping[str, UserRecord | None]
) -> None:
    """Refuse changes to users after which no administrator could log in.

    In `changes`, None stands for a deletion. The local operator and an administrator whom a plugin
    authenticates are exempt, since they can undo any such change.
    """
    if requester.is_local_operator or (
        requester.name not in users.by_name and requester.has_tag(ADMINISTRATOR)
    ):
        return
    kept = (user.record for name, user in users.by_name.items() if name not in changes)
    if not any(map(_administers, changes.values())) and not any(map(_administers, kept)):
        raise precondition_failed(
            "no administrator with a password would be left, so nobody could manage the broker"
        ).because("last_administrator")


def _administers(record: UserRecord | None) -> bool:
    return record is not None and ADMINISTRATOR in record.tags and bool(record.password_hash)
