"""Routes for permissions and topic permissions."""

from leveret.broker.access import users
from leveret.broker.records import PermissionRecord, TopicPermissionRecord
from leveret.management.definitions import schemas
from leveret.management.errors import bad_request, found
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing, listed
from leveret.management.http.routing import Right, Routes, WriteResult
from leveret.management.impact.execution import execute
from leveret.management.impact.removal import analyse_user_removal
from leveret.management.impact.report import Impact
from leveret.management.json_codec import require_short
from leveret.management.routes.administration.users import find_user, user_in_path, users_in_path
from leveret.management.views import definitions as views
from leveret.runtime.future import Future

_PERMISSION = "/api/permissions/{vhost}/{user}"
_TOPICS = "/api/topic-permissions/{vhost}/{user}"

routes = Routes(tag="users")


def _grantee(call: Call) -> tuple[users.User, str]:
    """Return the user and the virtual host in the path, or refuse with 400 as RabbitMQ does."""
    user = find_user(call)
    vhost = call.broker.vhosts.get(call.path["vhost"])
    if user is None or vhost is None or vhost.deletion is not None:
        kind = "user" if user is None else "vhost"
        error = bad_request("vhost_or_user_not_found")
        raise error.because("not_found", kind=kind, name=call.path[kind]).at(kind)
    return user, vhost.name


def _current_permission(call: Call) -> views.Permission | None:
    return next(views.permissions_of(filter(None, [find_user(call)]), call.path["vhost"]), None)


def _current_topics(call: Call) -> list[views.TopicPermission] | None:
    """Return the topic permissions that a condition is checked against.

    That is all of the user's in the virtual host. For a PUT without `If-Match` it is only the one
    for the exchange in the body, so that `If-None-Match` can add another exchange's.
    """
    permissions = list(
        views.topic_permissions_of(filter(None, [find_user(call)]), call.path["vhost"])
    )
    if (
        isinstance(call.body, schemas.TopicPermissionBody)
        and "If-Match" not in call.request.headers
    ):
        return [
            permission for permission in permissions if permission.exchange == call.body.exchange
        ] or None
    return permissions or None


@routes.add("GET /api/vhosts/{vhost}/permissions", Right.ADMINISTRATOR)
@routes.add("GET /api/users/{user}/permissions", Right.ADMINISTRATOR)
@routes.add("GET /api/permissions", Right.ADMINISTRATOR)
async def list_permissions(call: Call) -> Listing[views.Permission]:
    """List permissions."""
    return listed(views.permissions_of(users_in_path(call), call.path.get("vhost")))


@routes.add(f"GET {_PERMISSION}", Right.ADMINISTRATOR, etag_source=_current_permission)
async def get_permission(call: Call) -> views.Permission:
    """Show what a user may do in a virtual host."""
    return found(_current_permission(call))


@routes.add(
    f"PUT {_PERMISSION}", Right.ADMINISTRATOR, etag_source=_current_permission, checks_vhost=False
)
async def put_permission(call: Call, body: schemas.PermissionBody) -> WriteResult:
    """Set what a user may do in a virtual host. This also applies to their open connections."""
    user, vhost = _grantee(call)
    is_new = vhost not in user.permissions
    record = PermissionRecord(0, user.name, vhost, body.configure, body.write, body.read)
    await call.wait(call.broker.put_definition(record, call.actor))
    return WriteResult(is_new)


@routes.add(
    f"DELETE {_PERMISSION}", Right.ADMINISTRATOR, etag_source=_current_permission, has_dry_run=True
)
async def delete_permission(call: Call) -> Impact | None:
    """Remove a user's access to a virtual host."""
    vhost = found(_current_permission(call)).vhost
    return await execute(
        call,
        lambda analysis: analyse_user_removal(analysis, user_in_path(call), vhost),
        lambda: call.broker.delete_definition(
            found(user_in_path(call).permissions.get(vhost)).record, call.actor
        ),
    )


@routes.add("GET /api/vhosts/{vhost}/topic-permissions", Right.ADMINISTRATOR)
@routes.add("GET /api/users/{user}/topic-permissions", Right.ADMINISTRATOR)
@routes.add("GET /api/topic-permissions", Right.ADMINISTRATOR)
async def list_topic_permissions(call: Call) -> Listing[views.TopicPermission]:
    """List topic permissions."""
    return listed(views.topic_permissions_of(users_in_path(call), call.path.get("vhost")))


@routes.add(f"GET {_TOPICS}/{{exchange}}", Right.ADMINISTRATOR)
@routes.add(f"GET {_TOPICS}", Right.ADMINISTRATOR, etag_source=_current_topics)
async def get_topic_permissions(call: Call) -> list[views.TopicPermission]:
    """List a user's topic permissions in a virtual host: all, or that for one exchange."""
    permissions = views.topic_permissions_of([user_in_path(call)], call.path["vhost"])
    wanted = call.path.get("exchange")
    return found([view for view in permissions if wanted in (None, view.exchange)] or None)


@routes.add(f"PUT {_TOPICS}", Right.ADMINISTRATOR, etag_source=_current_topics, checks_vhost=False)
async def put_topic_permission(call: Call, body: schemas.TopicPermissionBody) -> WriteResult:
    """Set which routing keys a user may use with a topic exchange."""
    user, vhost = _grantee(call)
    exchange = require_short("an exchange name", body.exchange, "exchange")
    is_new = (vhost, exchange) not in user.topic_permissions
    record = TopicPermissionRecord(0, user.name, vhost, exchange, body.write, body.read)
    await call.wait(call.broker.put_definition(record, call.actor))
    return WriteResult(is_new)


@routes.add(f"DELETE {_TOPICS}/{{exchange}}", Right.ADMINISTRATOR)
@routes.add(f"DELETE {_TOPICS}", Right.ADMINISTRATOR, etag_source=_current_topics)
async def delete_topic_permissions(call: Call) -> None:
    """Remove a user's topic permissions in a virtual host: all, or that for one exchange."""
    deleted = Future(done=True)
    for view in await get_topic_permissions(call):
        record = user_in_path(call).topic_permissions[view.vhost, view.exchange].record
        deleted = deleted.join(call.broker.delete_definition(record, call.actor))
    await call.wait(deleted)
