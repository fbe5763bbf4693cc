"""Runs a destructive request: directly, as a dry run, or within the bounds of `at_most`."""

from collections.abc import Awaitable, Callable

from leveret.broker.queue.queue import Queue
from leveret.management.errors import ApiError, bad_request
from leveret.management.handling.call import Call, whole_number
from leveret.management.impact.analysis import ImpactAnalysis
from leveret.management.impact.counting import QueueCounter
from leveret.management.impact.report import AtMostExceeded, Impact, Totals
from leveret.management.views.replicas import node_of
from leveret.runtime.future import Future, do_nothing

Check = Callable[[], None]  # Raises if the request must not go ahead.


async def execute(
    call: Call,
    analyse: Callable[[ImpactAnalysis], Awaitable[None]],
    act: Callable[[], Future | None],
) -> Impact | None:
    """Run `act`, unless this is a dry run or what `analyse` finds exceeds `at_most`.

    Return the impact, or None if the request is neither a dry run nor bounded. `analyse` must
    refuse whatever `act` would. This node's queues are counted in the same step as `act`.
    """

    async def act_at_once(check: Check) -> Future | None:
        def check_and_act() -> Future | None:
            check()
            return act()

        return call.perform(check_and_act)

    return await execute_async(call, analyse, act_at_once)


async def execute_async(
    call: Call,
    analyse: Callable[[ImpactAnalysis], Awaitable[None]],
    act: Callable[[Check], Awaitable[Future | None]],
) -> Impact | None:
    """Like `execute`, for an `act` that may wait. It must call the check just before it acts."""
    if not call.route.is_dry_run() and not is_bounded(call):
        await call.wait(await act(do_nothing))
        return None
    bounds, analysis = _bounds(call), ImpactAnalysis(call)
    await analyse(analysis)
    await analysis.counter.fetch(list(analysis.measures))
    if call.route.is_dry_run():
        return call.perform(analysis.impact)
    impact: Impact | None = None

    def require_within_bounds() -> None:
        nonlocal impact
        impact = analysis.impact()
        _require_within(impact, bounds)

    await call.wait(await act(require_within_bounds))
    return impact


def is_bounded(call: Call) -> bool:
    return "at_most" in call.query


def has_message_bound(call: Call) -> bool:
    return "messages" in _bounds(call)


async def forward_if_bounded(call: Call, queue: Queue) -> None:
    """Forward a bounded request to the queue's node, so that no message arrives after the count.

    A node with no count is skipped: it is down, or runs release 0.1, which ignores the bound.
    """
    if is_bounded(call) and not call.is_relayed and not queue.is_local():
        counter = QueueCounter(call)
        await counter.fetch([queue])
        if counter.contents(queue) is not None:
            call.forward_if_remote(node_of(call, queue))


def _bounds(call: Call) -> dict[str, int]:
    bounds = {}
    for pair in filter(None, call.query.get("at_most", "").split(",")):
        name, _, count = pair.partition(":")
        if name not in Totals.__struct_fields__:
            raise bad_request(f"at_most has no total '{name}'; give it as a dry run does")
        bounds[name] = whole_number(f"{name} in at_most", count)
    return bounds


def _require_within(impact: Impact, bounds: dict[str, int]) -> None:
    totals = impact.totals
    grown = [
        f"{name} from {bound} to {getattr(totals, name)}"
        for name, bound in bounds.items()
        if getattr(totals, name) > bound
    ]
    if "messages" in bounds and "unknown" not in bounds and totals.unknown:
        grown.append("some queues cannot be counted")
    if grown:
        reason = f"Nothing was done, since what it would remove has grown: {', '.join(grown)}"
        raise ApiError(409, AtMostExceeded("conflict", reason, "grown", {}, impact=impact))
