"""Answers requests on `metrics_port`: this node's totals, and the probes of an orchestrator.

Nobody logs in there, so no answer names a queue, a virtual host or a user.
"""

from aiohttp import web

from leveret.broker.access.users import User
from leveret.broker.events.actor import Actor
from leveret.broker.records import UserRecord
from leveret.management.errors import ApiError, Problem
from leveret.management.handling import access
from leveret.management.handling.call import Call, RequestInfo, SharedState
from leveret.management.handling.query import require_known_parameters
from leveret.management.health.readiness import unready_reason
from leveret.management.http import bodies
from leveret.management.http.routing import Right, Route, Stream
from leveret.management.prometheus import scrapes
from leveret.management.prometheus.text import MEDIA_TYPE
from leveret.management.routes.operations.metrics import get_metrics

_METRICS = Route("GET", "/metrics", Right.ANYONE, get_metrics)
_NOT_FOUND = (
    "This port serves /metrics, /livez and /readyz. Metrics that name queues need a login, and are"
    " on the port of the HTTP API"
)


async def answer(shared: SharedState, request: web.BaseRequest) -> web.StreamResponse:
    path = request.rel_url.raw_path.removesuffix("/")
    if path not in ("/metrics", "/livez", "/readyz"):
        raise ApiError(404, Problem("not_found", _NOT_FOUND))
    if request.method not in ("GET", "HEAD"):
        raise ApiError(405, Problem("method_not_allowed", "Use GET"), {"Allow": "GET"})
    if path != "/metrics":
        reason = unready_reason(shared.context) if path == "/readyz" else None
        status = 200 if reason is None else 503
        return web.Response(status=status, text=f"{reason or 'ok'}\n", headers=bodies.HEADERS)
    access.require_own_origin(request, shared.context.host_names)
    require_known_parameters(_METRICS, request.query)
    shared.broker.scheduler.read_clock()
    info = RequestInfo(path, [("scope", "node")], None, Actor("", "HTTP"), request)
    call = Call(shared, info, _METRICS, {}, User(UserRecord(0, "", "", "")))
    stream = Stream[object](scrapes.aggregated(call).chunks)
    return await bodies.stream_response(request, stream, MEDIA_TYPE)
