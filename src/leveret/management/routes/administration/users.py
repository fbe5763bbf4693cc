"""Routes for users, their limits and their permissions."""

from msgspec import UNSET, Struct, UnsetType, to_builtins
from msgspec.structs import replace

from leveret.broker.access import passwords, users
from leveret.broker.access.permissions import CONFIGURE, READ, WRITE, Permission
from leveret.broker.records import UNLIMITED, PermissionRecord, TopicPermissionRecord
from leveret.management.definitions import changes, schemas
from leveret.management.definitions.administrators import (
    is_protected,
    require_administrator_left,
    require_unprotected,
)
from leveret.management.errors import bad_request, found, not_authorised
from leveret.management.handling.access import keep_session
from leveret.management.handling.call import Call
from leveret.management.handling.conditions import require_conditions
from leveret.management.handling.listing import Listing, listed
from leveret.management.http.routing import Right, Routes, Stored
from leveret.management.impact.execution import execute
from leveret.management.impact.removal import analyse_user_removal
from leveret.management.impact.report import Impact
from leveret.management.json_codec import require_short
from leveret.management.routes.administration.vhosts import LimitBody
from leveret.management.views import definitions as views
from leveret.runtime.future import Future

_PERMISSION = "/api/permissions/{vhost}/{user}"
_TOPICS = "/api/topic-permissions/{vhost}/{user}"

routes = Routes()


class Identity(Struct):
    name: str
    tags: tuple[str, ...]
    is_internal_user: bool  # False for a user of a plugin's authentication back end.


class HashedPassword(Struct):
    ok: str
    hashing_algorithm: str


class Rights(Struct):
    vhost: str
    configure: bool
    write: bool
    read: bool


class UserLimitsBody(Struct, rename="kebab", forbid_unknown_fields=True):
    """Limits to set together. A negative value lifts one, and one left out stays as it is."""

    max_connections: schemas.LimitValue | UnsetType = UNSET
    max_channels: schemas.LimitValue | UnsetType = UNSET


class UserNames(Struct):
    users: list[str]


class UserLimits(Struct):
    user: str
    value: dict[str, int]


def _find_user(call: Call) -> users.User | None:
    return call.broker.users.by_name.get(call.path["user"])


def _user(call: Call) -> users.User:
    return found(_find_user(call))


def _users(call: Call) -> list[users.User]:
    return [_user(call)] if "user" in call.path else views.all_users(call.broker)


def _grantee(call: Call) -> tuple[users.User, str]:
    """Return the user and the virtual host in the path, or refuse with 400 as RabbitMQ does."""
    user = _find_user(call)
    vhost = call.broker.vhosts.get(call.path["vhost"])
    if user is None or vhost is None or vhost.deletion is not None:
        kind = "user" if user is None else "vhost"
        error = bad_request("vhost_or_user_not_found")
        raise error.because("not_found", kind=kind, name=call.path[kind]).at(kind)
    return user, vhost.name


def _current_user(call: Call) -> views.User | None:
    user = _find_user(call)
    return None if user is None else views.user_view(user)


def _current_limits(call: Call) -> dict[str, int] | None:
    user = _find_user(call)
    return None if user is None else schemas.limits_of(user.record)


def _current_permission(call: Call) -> views.Permission | None:
    return next(views.permissions_of(filter(None, [_find_user(call)]), call.path["vhost"]), None)


def _current_topics(call: Call) -> list[views.TopicPermission] | None:
    """Return the topic permissions that a condition is checked against.

    That is all of the user's in the virtual host. For a PUT without `If-Match` it is only the one
    for the exchange in the body, so that `If-None-Match` can add another exchange's.
    """
    permissions = list(
        views.topic_permissions_of(filter(None, [_find_user(call)]), call.path["vhost"])
    )
    if (
        isinstance(call.body, schemas.TopicPermissionBody)
        and "If-Match" not in call.request.headers
    ):
        return [
            permission for permission in permissions if permission.exchange == call.body.exchange
        ] or None
    return permissions or None


@routes.add("GET /api/whoami", Right.MANAGEMENT)
async def who_am_i(call: Call) -> Identity:
    """Show the user who sends the request."""
    return Identity(call.user.name, call.user.record.tags, call.broker.users.is_listed(call.user))


@routes.add("GET /api/whoami/permissions", Right.MANAGEMENT, query=("name",))
async def list_own_rights(call: Call) -> list[Rights]:
    """List the user's rights in each of their virtual hosts: to `name`, or else to anything."""

    def may(right: str, vhost: str) -> bool:
        permission = call.user.permissions.get(vhost)
        if "name" in call.query or permission is None:
            return call.user.has_permission(right, vhost, call.query.get("name", ""))
        return getattr(permission.record, right) not in ("", "^$")

    entered = filter(call.user.can_access_vhost, sorted(call.broker.vhosts))
    return [
        Rights(vhost, may(CONFIGURE, vhost), may(WRITE, vhost), may(READ, vhost))
        async for vhost in call.slicer.iterate(entered)
    ]


@routes.add("GET /api/auth/hash_password/{password}", Right.ADMINISTRATOR)
async def get_password_hash(call: Call) -> HashedPassword:
    """Salt and hash a password, with the algorithm that a `password_hash` has if none is named."""
    hashed = passwords.hash_password(passwords.SHA256, call.path["password"].encode())
    return HashedPassword(hashed, passwords.SHA256)


@routes.add("GET /api/users", Right.ADMINISTRATOR)
async def list_users(call: Call) -> Listing[views.User]:
    """List all users."""
    return Listing(
        _users(call), lambda _, user: views.user_view(user), search_text=lambda user: user.name
    )


@routes.add("GET /api/users/without-permissions", Right.ADMINISTRATOR)
async def list_users_without_permissions(call: Call) -> Listing[views.User]:
    """List the users who have access to no virtual host."""
    return listed(views.user_view(user) for user in _users(call) if not user.permissions)


@routes.add("GET /api/users/{user}", Right.ADMINISTRATOR, etag_source=_current_user)
async def get_user(call: Call) -> views.User:
    """Show one user."""
    return views.user_view(_user(call))


@routes.add("PUT /api/users/{user}", Right.ADMINISTRATOR, etag_source=_current_user)
async def put_user(call: Call, body: schemas.UserBody) -> Stored:
    """Create a user, or replace their password and tags."""
    hashed = await changes.hash_password(call.context, body.password)
    async with call.shared.user_changes:
        require_conditions(call)
        name, registry = call.path["user"], call.broker.users
        current = registry.by_name.get(name)
        require_unprotected(current, call.user)
        permissions = _first_permissions(call, body) if current is None else []
        record = replace(body.record(name, current.record if current else None), **hashed)
        require_administrator_left(registry, call.user, {name: record})
        await keep_session(call, record)
        await call.wait(changes.put_user(call.broker, record, body.password, call.actor))
        async for permission in call.slicer.iterate(permissions):
            await call.wait(call.broker.put_definition(permission, call.actor))
    return Stored(current is None)


def _first_permissions(call: Call, body: schemas.UserBody) -> list[PermissionRecord]:
    """Return a new user's permissions. They are checked first, so a refusal creates no user."""
    records = body.permission_records(call.path["user"])
    for record in records:
        if record.vhost not in call.broker.vhosts:
            error = bad_request(f"no vhost '{record.vhost}'")
            raise error.because("not_found", kind="vhost", name=record.vhost).at("permissions")
        Permission(record)
    return records


@routes.add(
    "DELETE /api/users/{user}", Right.ADMINISTRATOR, etag_source=_current_user, has_dry_run=True
)
async def delete_user(call: Call) -> Impact | None:
    """Delete a user, and close their connections."""
    async with call.shared.user_changes:
        user = _user(call)
        require_unprotected(user, call.user)
        require_administrator_left(call.broker.users, call.user, {user.name: None})
        return await execute(
            call,
            lambda analysis: analyse_user_removal(analysis, user),
            lambda: call.broker.delete_definition(_user(call).record, call.actor),
        )


@routes.add("POST /api/users/bulk-delete", Right.ADMINISTRATOR)
async def delete_users(call: Call, body: UserNames) -> None:
    """Delete several users. Those who do not exist or are protected are skipped."""
    registry = call.broker.users
    async with call.shared.user_changes:
        existing = filter(None, map(registry.by_name.get, body.users))
        names = dict.fromkeys(user.name for user in existing if not is_protected(user, call.user))
        require_administrator_left(registry, call.user, names)
        deleted = Future(done=True)
        async for name in call.slicer.iterate(names):
            if name in registry.by_name:
                deleted = deleted.join(
                    call.broker.delete_definition(registry.by_name[name].record, call.actor)
                )
        await call.wait(deleted)


@routes.add("GET /api/user-limits/{user}", Right.MANAGEMENT, etag_source=_current_limits)
@routes.add("GET /api/user-limits", Right.MANAGEMENT)
async def list_user_limits(call: Call) -> Listing[UserLimits]:
    """List the users who have limits. Without the monitoring tag, a user sees only their own."""
    if not call.can_monitor() and call.path.get("user", call.user.name) != call.user.name:
        raise not_authorised("User not authorised to access object")
    shown = _users(call) if call.can_monitor() else [call.user]
    all_limits = (UserLimits(user.name, schemas.limits_of(user.record)) for user in shown)
    return listed(limits for limits in all_limits if limits.value)


@routes.add("PUT /api/user-limits/{user}", Right.ADMINISTRATOR, etag_source=_current_limits)
async def put_user_limits(call: Call, body: UserLimitsBody) -> None:
    """Set several limits: all of them, or none if one is refused."""
    fields = schemas.limit_fields(schemas.USER_LIMITS, to_builtins(body))
    await call.wait(call.broker.put_definition(replace(_user(call).record, **fields), call.actor))


@routes.add("PUT /api/user-limits/{user}/{name}", Right.ADMINISTRATOR)
async def put_user_limit(call: Call, body: LimitBody) -> None:
    """Set `max-connections` or `max-channels`."""
    fields = schemas.limit_fields(schemas.USER_LIMITS, {call.path["name"]: body.value})
    await call.wait(call.broker.put_definition(replace(_user(call).record, **fields), call.actor))


@routes.add("DELETE /api/user-limits/{user}/{name}", Right.ADMINISTRATOR)
async def delete_user_limit(call: Call) -> None:
    """Lift `max-connections` or `max-channels`."""
    await put_user_limit(call, LimitBody(UNLIMITED))


@routes.add("GET /api/vhosts/{vhost}/permissions", Right.ADMINISTRATOR)
@routes.add("GET /api/users/{user}/permissions", Right.ADMINISTRATOR)
@routes.add("GET /api/permissions", Right.ADMINISTRATOR)
async def list_permissions(call: Call) -> Listing[views.Permission]:
    """List permissions."""
    return listed(views.permissions_of(_users(call), call.path.get("vhost")))


@routes.add(f"GET {_PERMISSION}", Right.ADMINISTRATOR, etag_source=_current_permission)
async def get_permission(call: Call) -> views.Permission:
    """Show what a user may do in a virtual host."""
    return found(_current_permission(call))


@routes.add(
    f"PUT {_PERMISSION}", Right.ADMINISTRATOR, etag_source=_current_permission, checks_vhost=False
)
async def put_permission(call: Call, body: schemas.PermissionBody) -> Stored:
    """Set what a user may do in a virtual host. This also applies to their open connections."""
    user, vhost = _grantee(call)
    is_new = vhost not in user.permissions
    record = PermissionRecord(0, user.name, vhost, body.configure, body.write, body.read)
    await call.wait(call.broker.put_definition(record, call.actor))
    return Stored(is_new)


@routes.add(
    f"DELETE {_PERMISSION}", Right.ADMINISTRATOR, etag_source=_current_permission, has_dry_run=True
)
async def delete_permission(call: Call) -> Impact | None:
    """Remove a user's access to a virtual host."""
    vhost = found(_current_permission(call)).vhost
    return await execute(
        call,
        lambda analysis: analyse_user_removal(analysis, _user(call), vhost),
        lambda: call.broker.delete_definition(
            found(_user(call).permissions.get(vhost)).record, call.actor
        ),
    )


@routes.add("GET /api/vhosts/{vhost}/topic-permissions", Right.ADMINISTRATOR)
@routes.add("GET /api/users/{user}/topic-permissions", Right.ADMINISTRATOR)
@routes.add("GET /api/topic-permissions", Right.ADMINISTRATOR)
async def list_topic_permissions(call: Call) -> Listing[views.TopicPermission]:
    """List topic permissions."""
    return listed(views.topic_permissions_of(_users(call), call.path.get("vhost")))


@routes.add(f"GET {_TOPICS}/{{exchange}}", Right.ADMINISTRATOR)
@routes.add(f"GET {_TOPICS}", Right.ADMINISTRATOR, etag_source=_current_topics)
async def get_topic_permissions(call: Call) -> list[views.TopicPermission]:
    """List a user's topic permissions in a virtual host: all, or that for one exchange."""
    permissions = views.topic_permissions_of([_user(call)], call.path["vhost"])
    wanted = call.path.get("exchange")
    return found([view for view in permissions if wanted in (None, view.exchange)] or None)


@routes.add(f"PUT {_TOPICS}", Right.ADMINISTRATOR, etag_source=_current_topics, checks_vhost=False)
async def put_topic_permission(call: Call, body: schemas.TopicPermissionBody) -> Stored:
    """Set which routing keys a user may use with a topic exchange."""
    user, vhost = _grantee(call)
    exchange = require_short("an exchange name", body.exchange, "exchange")
    is_new = (vhost, exchange) not in user.topic_permissions
    record = TopicPermissionRecord(0, user.name, vhost, exchange, body.write, body.read)
    await call.wait(call.broker.put_definition(record, call.actor))
    return Stored(is_new)


@routes.add(f"DELETE {_TOPICS}/{{exchange}}", Right.ADMINISTRATOR)
@routes.add(f"DELETE {_TOPICS}", Right.ADMINISTRATOR, etag_source=_current_topics)
async def delete_topic_permissions(call: Call) -> None:
    """Remove a user's topic permissions in a virtual host: all, or that for one exchange."""
    deleted = Future(done=True)
    for view in await get_topic_permissions(call):
        record = _user(call).topic_permissions[view.vhost, view.exchange].record
        deleted = deleted.join(call.broker.delete_definition(record, call.actor))
    await call.wait(deleted)
