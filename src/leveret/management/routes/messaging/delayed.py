"""Routes that list and cancel the delayed messages of a queue or a delayed exchange."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from leveret.broker.inspection.delayed import readable_delay_queue
from leveret.broker.queue.queue import Queue
from leveret.management.errors import missing, unavailable
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes, Stream
from leveret.management.impact.analysis import ImpactAnalysis, QueueLoss, loss_in
from leveret.management.impact.execution import execute
from leveret.management.impact.report import Impact
from leveret.management.json_codec import require_short
from leveret.management.routes.messaging.inspection import (
    BROWSE_QUERY,
    SeenMessage,
    browsed_chunks,
    readable_queue_in_path,
    require_local,
)
from leveret.management.routes.topology.exchanges import exchange_in_path
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.broker.inspection.removal import Cancellation

_IN_QUEUE = "/api/queues/{vhost}/{name}/delayed"
_IN_EXCHANGE = "/api/exchanges/{vhost}/{name}/delayed"

routes = Routes()


@routes.add(f"GET {_IN_QUEUE}", Right.MANAGEMENT, query=BROWSE_QUERY)
async def list_delayed_in_queue(call: Call) -> Stream[list[SeenMessage]]:
    """List the messages that wait for their due time or a retry, the soonest first."""
    return Stream(browsed_chunks(call, readable_queue_in_path(call), delayed=True))


@routes.add(f"GET {_IN_EXCHANGE}", Right.MANAGEMENT, query=BROWSE_QUERY)
async def list_delayed_in_exchange(call: Call) -> Stream[list[SeenMessage]]:
    """List the messages that a delayed exchange holds, the soonest first."""
    return Stream(browsed_chunks(call, delay_queue_in_path(call), delayed=True))


@routes.add(f"DELETE {_IN_QUEUE}/{{message_id}}", Right.MANAGEMENT, has_dry_run=True)
async def cancel_delayed_in_queue(call: Call) -> Impact | None:
    """Discard the delayed messages that have this `message_id`. 404 if there is none."""
    return await _cancel(call, readable_queue_in_path)


@routes.add(f"DELETE {_IN_EXCHANGE}/{{message_id}}", Right.MANAGEMENT, has_dry_run=True)
async def cancel_delayed_in_exchange(call: Call) -> Impact | None:
    """Discard the held messages that have this `message_id`. 404 if there is none."""
    return await _cancel(call, delay_queue_in_path)


def delay_queue_in_path(call: Call) -> Queue:
    delay_queue = readable_delay_queue(call.client(), exchange_in_path(call).name)
    return require_local(call, delay_queue)


async def _cancel(call: Call, queue_of: Callable[[Call], Queue]) -> Impact | None:
    """Cancel the messages with the id in the path.

    A dry run or a bounded request first scans only to count. A bounded one then discards no more
    than that count.
    """
    from leveret.broker.inspection.removal import Cancellation

    message_id = require_short("a message id", call.path["message_id"])
    if not message_id:
        raise missing()
    queue, scans = queue_of(call), list[Cancellation]()

    def scan(count_max: int | None) -> Future:
        scans.append(Cancellation(queue, message_id, count_max, call.actor))
        return scans[-1].done

    async def analyse(analysis: ImpactAnalysis) -> None:
        await call.wait(scan(0))
        count = _require_complete(queue, scans[0]).matched
        analysis.losses.append(loss_in(queue, QueueLoss(count, delayed=count)))

    impact = await execute(call, analyse, lambda: scan(scans[0].matched if scans else None))
    last = _require_complete(queue, scans[-1])
    if impact is not None and not call.route.is_dry_run():  # Some may have come due meanwhile.
        impact.totals.messages = last.taken
        impact.losses = [loss_in(queue, QueueLoss(last.taken, delayed=last.taken))]
    return impact


def _require_complete(queue: Queue, scan: "Cancellation") -> "Cancellation":
    if queue.backlog.damage is not None:
        raise unavailable(f"{queue.description()} is damaged: {queue.backlog.damage}")
    if scan.problem is not None:
        error = unavailable(f"{queue.description()} has lost its leader; ask again")
        raise error.because("no_leader")
    if not scan.matched:
        raise missing()
    return scan
