"""Routes and their lookup. Access control and the OpenAPI description read the same routes."""

import inspect
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Generic, TypeVar
from urllib.parse import unquote

from leveret.broker.access import users
from leveret.management.errors import ApiError, Problem, bad_request, missing

JSON = "application/json"
DRY_RUN_PREFIX = "/api/dry-run/"
NAME_MARK = "~"  # With `names=marked`, it escapes a name that a path cannot hold, such as ".".
BODY_BYTES_MAX = 256 << 10

Handler = Callable[..., Awaitable[object]]

_H = TypeVar("_H", bound=Handler)
_V = TypeVar("_V")


class Right(Enum):
    """Who may use a route: the user needs any one of these tags."""

    ANYONE = ()
    MANAGEMENT = (users.MANAGEMENT, users.POLICYMAKER, users.MONITORING, users.ADMINISTRATOR)
    POLICYMAKER = (users.POLICYMAKER, users.ADMINISTRATOR)
    MONITORING = (users.MONITORING, users.ADMINISTRATOR)
    POLICYMAKER_OR_MONITORING = (users.POLICYMAKER, users.MONITORING, users.ADMINISTRATOR)
    ADMINISTRATOR = (users.ADMINISTRATOR,)


@dataclass(frozen=True)
class WriteResult:
    """A handler's answer to a write: 201 if the object is new, otherwise 204."""

    is_new: bool
    location: str | None = None


class Flush(bytes):
    """A chunk after which a stream continues only once all is sent to a connected client."""


@dataclass(frozen=True)
class Stream(Generic[_V]):
    """An answer that is sent while it is produced. `_V` is the type of the whole body."""

    chunks: AsyncGenerator[bytes, None]
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Upload:
    """A JSON document that its handler decodes in slices. It may come as the form field `file`."""

    text: bytearray


@dataclass(frozen=True)
class Route:
    """A method and a path, with their handler and access rules.

    The handler's annotations give the JSON types: `(call[, body]) -> answer`. None means 204.
    """

    method: str
    path: str
    right: Right
    handler: Handler
    query: tuple[str, ...] = ()
    # Whether the path's `{vhost}` must exist, and admit the user unless an administrator.
    checks_vhost: bool = True
    body_bytes_max: int = BODY_BYTES_MAX
    media_type: str = JSON
    # Returns the definition at the path, or None, for `ETag`, `If-Match` and `If-None-Match`.
    etag_source: Callable[[Any], object] | None = None
    has_dry_run: bool = False  # Then its handler also serves the path under `DRY_RUN_PREFIX`.
    # A path with the same answer, by which other nodes are asked. Names are not marked there, so
    # this path's fixed word could be taken for one.
    alias_of: str | None = None
    checks_query: bool = True  # False for a plugin's route that does not list its parameters.
    tag: str = ""  # Its group in the OpenAPI document, if that is not its module's name.

    def is_dry_run(self) -> bool:
        return self.has_dry_run and self.path.startswith(DRY_RUN_PREFIX)

    def with_dry_run(self) -> list["Route"]:
        """Return this route, and the route of its dry run if it has one.

        A dry run has a path of its own, so that a broker without dry runs answers 404 and does
        nothing.
        """
        path = DRY_RUN_PREFIX + self.path.removeprefix("/api/")
        return [self, replace(self, path=path)] if self.has_dry_run else [self]

    def body_type(self) -> Any:
        return self.handler.__annotations__.get("body")

    def answer_type(self) -> Any:
        return self.handler.__annotations__["return"]

    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.handler) or "").split())

    def segments(self) -> list[str]:
        return self.path.split("/")[1:]

    def variables(self) -> list[str]:
        return [segment[1:-1] for segment in self.segments() if segment.startswith("{")]


class Routes(list[Route]):
    """A module's list of routes."""

    def __init__(self, routes: Iterable[Route] = (), *, tag: str = "") -> None:
        super().__init__(routes)
        self._tag = tag

    def add(self, target: str, right: Right, **options: Any) -> Callable[[_H], _H]:
        """Return a decorator that registers a handler. `target` is as in "GET /api/queues"."""

        def register(handler: _H) -> _H:
            method, path = target.split()
            self.extend(
                Route(method, path, right, handler, tag=self._tag, **options).with_dry_run()
            )
            return handler

        return register


class Router:
    """Finds the route for a method and a path."""

    def __init__(self, routes: Iterable[Route]) -> None:
        self._by_length: dict[int, list[tuple[list[str], Route]]] = {}
        # "{" sorts after letters, so a fixed word is tried before a variable.
        for route in sorted(routes, key=Route.segments):
            segments = route.segments()
            self._by_length.setdefault(len(segments), []).append((segments, route))

    def find(
        self, method: str, raw_path: str, *, has_marks: bool = False
    ) -> tuple[Route, dict[str, str]]:
        """Return the route for a request, and the values of its path's variables.

        The path is split before it is decoded, since names may hold slashes. With `has_marks`, a
        segment that begins with `NAME_MARK` is always a name, and the mark is not part of it.
        """
        try:
            given = [
                unquote(part, errors="strict") for part in raw_path.removesuffix("/").split("/")[1:]
            ]
            "".join(given).encode()
        except UnicodeError:
            raise bad_request("the path is not UTF-8") from None
        allowed = set()
        for segments, route in self._by_length.get(len(given), []):
            values = _match(segments, given, NAME_MARK if has_marks else "")
            if values is not None:
                if route.method == ("GET" if method == "HEAD" else method):
                    return route, values
                allowed.add(route.method)
        if not allowed:
            raise missing()
        methods = ", ".join(sorted(allowed))
        raise ApiError(405, Problem("method_not_allowed", f"Use {methods}"), {"Allow": methods})


def without_marks(raw_path: str) -> str:
    """Remove `NAME_MARK` from the start of each segment of a path."""
    return re.sub(f"/({NAME_MARK}|%7[Ee])", "/", raw_path)


def _match(segments: list[str], given: list[str], mark: str) -> dict[str, str] | None:
    values = {}
    for segment, text in zip(segments, given, strict=True):
        if segment[0] == "{":
            values[segment[1:-1]] = text.removeprefix(mark)
        elif segment != text:
            return None
    return values
