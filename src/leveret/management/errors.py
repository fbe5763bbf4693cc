"""Refusals, with the statuses and bodies that RabbitMQ's API gives them."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec import Raw, Struct

from leveret.broker.errors import Code, RefusalError

_T = TypeVar("_T")


class Problem(Struct):
    error: str
    reason: str


class ApiError(Exception):
    def __init__(
        self, status: int, body: Struct | Raw, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(status)
        self.status = status
        self.body = body
        self.headers = headers or {}


class ElsewhereError(ApiError):
    """Raised by a handler, before it has changed anything, to have one of those nodes answer."""

    def __init__(self, nodes: Sequence[str]) -> None:
        super().__init__(404, missing().body)
        self.nodes = nodes


def bad_request(reason: str, error: str = "bad_request") -> ApiError:
    return ApiError(400, Problem(error, reason))


def not_authorised(reason: str) -> ApiError:
    return ApiError(401, Problem("not_authorised", reason))


def outside_vhost() -> ApiError:
    return not_authorised("User not authorised to access virtual host")


def missing() -> ApiError:
    return ApiError(404, Problem("Object Not Found", "Not Found"))


def unavailable(reason: str) -> ApiError:
    return ApiError(503, Problem("service_unavailable", reason))


def node_down(node: str) -> ApiError:
    return unavailable(f"node '{node}' is down or inaccessible")


def found(value: _T | None) -> _T:
    if value is None:
        raise missing()
    return value


def from_refusal(refusal: RefusalError) -> ApiError:
    if refusal.code in (Code.ACCESS_REFUSED, Code.NOT_ALLOWED):
        return not_authorised(refusal.detail)
    if refusal.code == Code.NOT_FOUND:
        return ApiError(404, Problem("not_found", refusal.detail))
    if refusal.code in (Code.CONNECTION_FORCED, Code.INTERNAL_ERROR):  # A cluster is in trouble.
        return unavailable(refusal.detail)
    return bad_request(refusal.detail)
