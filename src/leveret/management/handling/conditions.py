"""Conditional requests (RFC 9110, section 13), so that a stale form overwrites nothing."""

import contextlib
import hashlib
from collections.abc import AsyncIterator

from leveret.management.errors import ApiError, Problem
from leveret.management.handling.call import Call
from leveret.management.json_codec import to_json


def etag_header(call: Call) -> dict[str, str]:
    """Return the `ETag` of the definition that a GET asks for, if it has one."""
    tag = _entity_tag(call) if call.route.method == "GET" else None
    return {} if tag is None else {"ETag": tag}


@contextlib.asynccontextmanager
async def conditions_met(call: Call) -> AsyncIterator[None]:
    """Run the block only if the request's `If-Match` and `If-None-Match` hold.

    Conditional requests run one at a time, since in a cluster a change is visible only once it has
    been agreed.
    """
    if not _is_conditional(call):
        yield
        return
    async with call.shared.conditional_changes:
        require_conditions(call)
        yield


def require_conditions(call: Call) -> None:
    """Refuse with 412 if `If-Match` or `If-None-Match` does not hold.

    A handler that waits before it makes its change calls this again.
    """
    if not _is_conditional(call):
        return
    headers, current = call.request.headers, _entity_tag(call)
    if "If-Match" in headers and current is None:
        raise _failed("gone", "It has been deleted meanwhile")
    if "If-Match" in headers and not _is_among(current, headers["If-Match"]):
        raise _failed("changed", "It has been changed meanwhile")
    if _is_among(current, headers.get("If-None-Match", "")):
        raise _failed("already_exists", "It exists already").at("name")


def _is_conditional(call: Call) -> bool:
    if call.route.etag_source is None or call.route.method == "GET" or call.is_relayed:
        return False
    return "If-Match" in call.request.headers or "If-None-Match" in call.request.headers


def _entity_tag(call: Call) -> str | None:
    definition = None if call.route.etag_source is None else call.route.etag_source(call)
    if definition is None:
        return None
    return f'"{hashlib.sha256(to_json(definition)).hexdigest()[:32]}"'


def _is_among(tag: str | None, header: str) -> bool:
    """Whether the header lists the tag. A weak one counts, as compressing proxies weaken tags."""
    listed = {item.strip().removeprefix("W/") for item in header.split(",")}
    return tag is not None and bool(listed & {tag, "*"})


def _failed(code: str, reason: str) -> ApiError:
    return ApiError(412, Problem("precondition_failed", reason)).because(code)
