"""Routes that reload a node's settings, or override one of them while the node runs."""

from msgspec import Struct

from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes
from leveret.management.live_settings import LogLevel, ReloadResult, Threshold

_NODE = "/api/nodes/{node}"

routes = Routes()


class LogLevelBody(Struct, forbid_unknown_fields=True):
    level: LogLevel


@routes.add(f"POST {_NODE}/reload", Right.ADMINISTRATOR, query=("reset",))
async def reload_settings(call: Call) -> ReloadResult:
    """Reload a node's settings and certificates, as SIGHUP does. A bad file changes nothing."""
    call.forward_if_remote(call.path["node"])
    return await call.context.settings.reload(call.actor, drops_overrides=call.flag("reset"))


@routes.add(f"PUT {_NODE}/log-level", Right.ADMINISTRATOR)
async def put_log_level(call: Call, body: LogLevelBody) -> None:
    """Set a node's log level until it restarts."""
    call.forward_if_remote(call.path["node"])
    call.context.settings.set_log_level(body.level, call.actor)


@routes.add(f"PUT {_NODE}/disk-free-limit", Right.ADMINISTRATOR)
async def put_disk_free_limit(call: Call, body: Threshold) -> None:
    """Set the free space below which a node blocks publishers, until it restarts."""
    _require_one_form(body)
    call.forward_if_remote(call.path["node"])
    await call.context.settings.set_disk_free_limit(body, call.actor)


@routes.add(f"PUT {_NODE}/vm-memory-high-watermark", Right.ADMINISTRATOR)
async def put_memory_high_watermark(call: Call, body: Threshold) -> None:
    """Set the memory above which a node blocks publishers, until it restarts. 0 blocks them now."""
    _require_one_form(body)
    if (body.relative or 0) > 1:
        raise bad_request("relative must be at most 1").because("too_large", max=1).at("relative")
    call.forward_if_remote(call.path["node"])
    call.context.settings.set_memory_high_watermark(body, call.actor)


def _require_one_form(threshold: Threshold) -> None:
    if (threshold.absolute is None) == (threshold.relative is None):
        raise bad_request("give either absolute or relative")
