"""One request, as a handler sees it."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from aiohttp import web

from leveret.broker.access.users import ADMINISTRATOR, MONITORING, User
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.faults import call_guarded
from leveret.broker.session.client import Client
from leveret.management.context import Context
from leveret.management.errors import ElsewhereError, bad_request, found, outside_vhost
from leveret.management.handling.pacing import Pacer
from leveret.management.http.routing import Route
from leveret.management.http.tokens import Tokens
from leveret.management.messages.moves import Moves
from leveret.management.statistics.history import TOTAL_HISTORY_SECONDS, Span
from leveret.management.statistics.sampler import Sampler
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.management.cluster.relay import Relay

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
        self.moves = Moves()
        self.importing = asyncio.Lock()
        self.conditional_changes = asyncio.Lock()
        # So that two requests cannot each remove one of the last two administrators.
        self.user_changes = asyncio.Lock()
        self.large_bodies = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)
        self.browsing = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)
        self.relay: Relay | None = None  # In a cluster.
        self.logins_at_reset: Counter[tuple[str, bool]] = Counter()

    def logins(self) -> Counter[tuple[str, bool]]:
        """By protocol, and by whether they succeeded."""
        counts = Counter({(protocol, True): 0 for protocol in ("amqp091", "http")})
        for (protocol, succeeded), count in self.context.broker.logins.outcomes.items():
            name = protocol.partition(" ")[0].lower()  # Without its version.
            counts["amqp091" if name == "amqp" else name, succeeded] += count
        return counts

    def login_protocols(self) -> list[str]:
        return sorted({protocol for protocol, _ in self.logins()})

    def perform(self, action: Callable[[], _T]) -> _T:
        """Make a call into the broker, after the dispatching that it could observe."""
        broker = self.context.broker
        call_guarded(broker.scheduler, broker.dispatcher.run)
        return call_guarded(broker.scheduler, action)

    async def run(self, operation: Coroutine[Any, Any, _T]) -> _T:
        """Run a coroutine of the broker's core. It is cancelled if the calling task is."""
        scheduler = self.context.broker.scheduler
        future: Future[_T] | None = None
        try:
            future = self.perform(lambda: scheduler.spawn(operation))
            if not future.done:
                await self.context.wait(future)
                scheduler.read_clock()
            return future.result()
        finally:
            if future is None:
                operation.close()
            else:
                future.cancel()

    async def attempt(self, action: Callable[[], Any]) -> Any:
        """Make a plugin's call into the broker, which may or may not be a coroutine."""
        result = self.perform(action)
        return await self.run(result) if isinstance(result, Coroutine) else result


@dataclass(frozen=True)
class Asked:
    """As much of a request as another node needs to answer it."""

    raw_path: str
    query: list[tuple[str, str]]
    reason: str | None  # The header `X-Reason`.
    request: web.BaseRequest | None = None  # None if another node has relayed it.


class Call:
    def __init__(
        self,
        shared: Shared,
        asked: Asked,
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
        self.asked = asked
        self.route = route
        self.query = dict(reversed(asked.query))  # The first of a name counts.
        self.path = path  # The values of the route's `{variables}`.
        self.user = user
        self.body: object = None  # Once it has been read.
        self.is_relayed = asked.request is None
        is_alone = self.is_relayed or self.query.get("scope") == "node"
        self.relay = None if is_alone else shared.relay  # If it answers for the whole cluster.
        self.others = [] if self.relay is None else self.relay.others()
        self.message_span = self._span("msg_rates")
        self.length_span = self._span("lengths")
        self.data_span = self._span("data_rates")
        self.node_span = self._span("node_stats")

    @property
    def request(self) -> web.BaseRequest:
        assert self.asked.request is not None
        return self.asked.request

    def members(self) -> list[str]:
        """Every node of the cluster, whether or not it runs."""
        relay = self.shared.relay
        return sorted([self.node, *([] if relay is None else relay.others())])

    def require_at(self, node: str) -> None:
        """Unless that is this node, the handler ends here, and runs there for the same user."""
        if node != self.node:
            raise ElsewhereError([node] if node in self.members() else [])

    async def gather(
        self,
        kind: type[_T],
        nodes: Sequence[str] | None = None,
        more: Sequence[tuple[str, str]] = (),
    ) -> dict[str, _T]:
        """What the other nodes that are up answer for themselves. `more` is added to the query."""
        if self.relay is None:
            return {}
        return await self.relay.gather(self, kind, self.others if nodes is None else nodes, more)

    def all_values(self, name: str) -> list[str]:
        return [value for key, value in self.asked.query if key == name]

    def now_ms(self) -> int:
        return self.broker.scheduler.now_ms

    def flag(self, name: str) -> bool:
        return self.query.get(name) == "true"

    def wants_nulls(self) -> bool:
        """Whether the request asks for null, in place of 0, for a figure that is not known."""
        return self.query.get("unknown") == "null"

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
        return Client(self.vhost(), self.user)

    async def wait(self, pending: Future | None) -> None:
        if pending is not None and (not pending.done or pending.error is not None):
            await self.context.wait(pending)
            self.broker.scheduler.read_clock()

    def perform(self, action: Callable[[], _T]) -> _T:
        return self.shared.perform(action)

    async def run(self, operation: Coroutine[Any, Any, _T]) -> _T:
        return await self.shared.run(operation)

    async def attempt(self, action: Callable[[], Any]) -> Any:
        return await self.shared.attempt(action)

    def _visible_vhosts(self, sees_all: bool) -> list[VirtualHost]:
        if "vhost" not in self.path:
            vhosts = sorted(self.broker.vhosts.items())
            return [vhost for name, vhost in vhosts if sees_all or self.user.can_access_vhost(name)]
        vhost = self.vhost()
        if not sees_all and not self.user.can_access_vhost(vhost.name):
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
