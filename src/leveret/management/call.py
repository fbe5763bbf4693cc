"""One request, as a handler sees it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from aiohttp import web

from leveret.broker.access.users import ADMINISTRATOR, MONITORING, User
from leveret.broker.client import Client
from leveret.broker.errors import RefusalError
from leveret.broker.vhost import VirtualHost
from leveret.management.context import Context
from leveret.management.errors import bad_request, found, outside_vhost
from leveret.management.history import TOTAL_HISTORY_SECONDS, Span
from leveret.management.pacing import Pacer
from leveret.management.sampler import Sampler
from leveret.management.table import Route
from leveret.management.tokens import Tokens
from leveret.runtime.pending import NotYetError, Pending

_SAMPLES_MAX = 720
_LARGE_BODIES_AT_ONCE = 2

_T = TypeVar("_T")


class Shared:
    """What outlasts a request."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.pacer = Pacer(context.broker.scheduler)
        self.sampler = Sampler(context, self.pacer)
        self.tokens = Tokens()
        self.importing = asyncio.Lock()
        self.large_bodies = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)
        self.browsing = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)
        self.http_logins: Counter[bool] = Counter()  # By whether they succeeded.
        self.logins_at_reset: Counter[tuple[str, bool]] = Counter()

    def logins(self) -> Counter[tuple[str, bool]]:
        """By protocol, and by whether they succeeded."""
        logins, counts = self.context.broker.logins, Counter[tuple[str, bool]]()
        for succeeded, total in ((True, logins.accepted), (False, logins.refused)):
            counts["http", succeeded] = self.http_logins[succeeded]
            counts["amqp091", succeeded] = total - self.http_logins[succeeded]
        return counts

    async def attempt(self, action: Callable[[], _T]) -> _T:
        """Make a broker call, again and again while it says not yet."""
        broker = self.context.broker
        while True:
            broker.dispatcher.run()
            try:
                return action()
            except NotYetError as delay:
                with contextlib.suppress(RefusalError):  # The next attempt says what it means.
                    await self.context.wait(delay.pending)
                broker.scheduler.read_clock()


class Call:
    def __init__(
        self,
        shared: Shared,
        request: web.BaseRequest,
        route: Route,
        path: dict[str, str],
        user: User,
    ) -> None:
        self.shared = shared
        self.context = shared.context
        self.broker = shared.context.broker
        self.node = self.broker.options.node_name
        self.pacer = shared.pacer
        self.sampler = shared.sampler
        self.request = request
        self.route = route
        self.query = request.query
        self.path = path  # The values of the route's `{variables}`.
        self.user = user
        self._asked: dict[object, list[Any]] = {}
        self.message_span = self._span("msg_rates")
        self.length_span = self._span("lengths")
        self.data_span = self._span("data_rates")
        self.node_span = self._span("node_stats")

    def now_ms(self) -> int:
        return self.broker.scheduler.now_ms

    def flag(self, name: str) -> bool:
        return self.query.get(name) == "true"

    def integer(self, name: str, default: int) -> int:
        return whole_number(name, self.query[name]) if name in self.query else default

    def vhost(self) -> VirtualHost:
        return found(self.broker.vhosts.get(self.path["vhost"]))

    def vhosts(self) -> list[VirtualHost]:
        """The one in the path, or else all whose contents the user may see."""
        return self._visible_vhosts(self.user.has_tag(ADMINISTRATOR))

    def watched_vhosts(self) -> list[VirtualHost]:
        """Likewise, for totals, limits and connections, which monitoring sees everywhere."""
        return self._visible_vhosts(self.monitors())

    def monitors(self) -> bool:
        return self.user.has_tag(MONITORING, ADMINISTRATOR)

    def client(self) -> Client:
        """The user at work in the path's virtual host, with the rights of a connection."""
        client = Client(self.vhost(), self.user)
        client.asked = self._asked  # An attempt must find the answer that the last one asked for.
        return client

    async def wait(self, pending: Pending | None) -> None:
        if pending is not None and (not pending.done or pending.failure is not None):
            await self.context.wait(pending)
            self.broker.scheduler.read_clock()

    async def attempt(self, action: Callable[[], _T]) -> _T:
        return await self.shared.attempt(action)

    def _visible_vhosts(self, sees_all: bool) -> list[VirtualHost]:
        if "vhost" not in self.path:
            vhosts = sorted(self.broker.vhosts.items())
            return [vhost for name, vhost in vhosts if sees_all or self.user.may_enter(name)]
        vhost = self.vhost()
        if not sees_all and not self.user.may_enter(vhost.name):
            raise outside_vhost()
        return [vhost]

    def _span(self, prefix: str) -> Span | None:
        if f"{prefix}_age" not in self.query or f"{prefix}_incr" not in self.query:
            return None
        age = min(self.integer(f"{prefix}_age", 0), TOTAL_HISTORY_SECONDS)
        step = self.integer(f"{prefix}_incr", 0)
        if not step or age // step > _SAMPLES_MAX:
            reason = f"{prefix}_age and {prefix}_incr may ask for {_SAMPLES_MAX} samples"
            raise bad_request(reason, "invalid_range_parameters")
        return Span(age * 1000, step * 1000)


def whole_number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 15):
        raise bad_request(f"{name} must be a whole number")
    return int(text)
