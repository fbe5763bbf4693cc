"""Turns a plugin's HTTP handler into a route of the API."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, get_type_hints

from leveret.broker.errors import RefusalError
from leveret.management.errors import ApiError, Problem
from leveret.management.handling.call import Call
from leveret.management.http.routing import Handler, Right, Route
from leveret.plugin import Channel
from leveret.server.plugin_faults import PLUGIN_ERRORS, reraise_if_cancelled
from leveret.server.plugins.runtime import PluginRuntime

_TARGET = re.compile(r"(GET|PUT|POST|PATCH|DELETE) ((?:/(?:[\w.~-]+|\{\w+\}))+)")


class _Request:
    """Implements `plugin.Request`, by adding `channel` to the API's own request object."""

    def __init__(self, call: Call, runtime: PluginRuntime) -> None:
        self._call = call
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def channel(self, vhost: str | None = None) -> AbstractAsyncContextManager[Channel]:
        call = self._call
        vhost = call.path.get("vhost", "/") if vhost is None else vhost
        return self._runtime.channel(vhost, call.user)


def make_route(
    target: str,
    handler: Handler,
    right: str,
    query: Sequence[str] | None,
    checks_vhost: bool,
    runtime: Callable[[], PluginRuntime],
) -> Route:
    parts = _TARGET.fullmatch(target)
    if parts is None:
        raise ValueError(f"{target!r} is not a method and a path, such as 'GET /api/audit'")
    if right.upper() not in Right.__members__:
        raise ValueError(f"{right!r} is not one of {', '.join(Right.__members__).lower()}")

    @functools.wraps(handler)
    async def guarded(call: Call, *body: object) -> object:
        try:
            return await handler(_Request(call, runtime()), *body)
        except (ApiError, RefusalError):
            raise
        except PLUGIN_ERRORS as error:
            reraise_if_cancelled(error)
            runtime().report_fault(f"to answer {target}", error, log_text=False)
            raise ApiError(500, Problem("internal_server_error", "See the broker's log")) from None

    guarded.__annotations__ = _json_types(handler)
    route = Route(parts[1], parts[2], Right[right.upper()], guarded, checks_vhost=checks_vhost)
    return replace(route, query=tuple(query or ()), checks_query=query is not None)


def pattern_of(route: Route) -> str:
    """Return a key that is equal for two routes that would match the same requests."""
    return route.method + " " + re.sub(r"\{\w+\}", "{}", route.path)


def _json_types(handler: Handler) -> dict[str, Any]:
    """Return the annotations of a handler's body and answer."""
    if not inspect.iscoroutinefunction(handler):
        raise TypeError(f"the handler {handler!r} must be an async function")
    hints = get_type_hints(handler, include_extras=True)
    answer = hints.get("return", Any)
    types = {"return": None if answer is type(None) else answer}
    if "body" in inspect.signature(handler).parameters:
        types["body"] = hints.get("body", Any)
    return types
