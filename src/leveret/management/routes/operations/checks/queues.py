"""The health checks of queues: whether they serve now, and which would stop with this node."""

from collections.abc import Callable
from typing import Any

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.patterns import Pattern, PatternTooSlowError
from leveret.broker.queue.queue import Queue
from leveret.broker.session import queue_operations
from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.health.conditions import name_queues
from leveret.management.http.routing import Right, Routes
from leveret.management.messages.session import open_session
from leveret.management.routes.operations.checks.answers import Healthy, failed
from leveret.management.routes.operations.checks.conditions import require_no_resource_alarm
from leveret.management.statistics.readings import all_queues_in
from leveret.message.message import Message, make_address
from leveret.message.table import encode_table

_TEST_QUEUE = "aliveness-test"
_LEADERLESS = "GET /api/health/checks/quorum-queues-without-elected-leaders"

routes = Routes(tag="health")


@routes.add("GET /api/aliveness-test/{vhost}", Right.MANAGEMENT)
async def check_aliveness(call: Call) -> Healthy:
    """Declare the queue `aliveness-test`, publish a message to it and get one back.

    In a cluster each node has its own queue, whose name ends in the node's name.
    """
    require_no_resource_alarm(call)
    name, arguments = _TEST_QUEUE, b""
    if call.context.cluster is not None:
        name = f"{name}-{call.node}"
        arguments = encode_table({"x-queue-leader-locator": "client-local"})

    client = call.client()
    if name not in client.vhost.queues:
        try:
            await call.run(queue_operations.declare_queue(client, name, arguments=arguments))
        except RefusalError as refusal:
            # While this waited, another client may have declared it with other arguments.
            if refusal.code != ReplyCode.PRECONDITION_FAILED or name not in client.vhost.queues:
                raise
    queue = queue_operations.readable_queue(client, name)
    if queue.is_unknown_to_owner():
        await call.wait(queue.declare_commit)
    async with open_session(call) as session:
        await session.publish(Message(make_address("", name), bytes(2), b""), b"test_message")
        if await session.get(name, auto_ack=True) is None:
            raise failed("The test message did not come back")
    return Healthy()


@routes.add("GET /api/health/checks/virtual-hosts", Right.MANAGEMENT)
async def check_virtual_hosts(call: Call) -> Healthy:
    """Fails while queues of this node are down, since their files are lost or damaged."""
    down = await _queues_where(
        call, lambda queue: queue.down_reason is not None or queue.damage() is not None
    )
    if down:
        raise failed(
            f"{len(down)} queue(s) of this node are down, since their files are lost or damaged",
            virtual_hosts=sorted({queue.vhost.name for queue in down}),
            queues=name_queues(down),
        )
    return Healthy()


@routes.add(f"{_LEADERLESS}/all-vhosts", Right.MANAGEMENT)
@routes.add(f"{_LEADERLESS}/all-vhosts/pattern/{{pattern}}", Right.MANAGEMENT)
@routes.add(f"{_LEADERLESS}/vhost/{{vhost}}", Right.MANAGEMENT)
@routes.add(f"{_LEADERLESS}/vhost/{{vhost}}/pattern/{{pattern}}", Right.MANAGEMENT)
async def check_leaders(call: Call) -> Healthy:
    """Fails while a quorum queue, whose name matches any pattern, has no leader or no majority."""
    pattern, cluster = Pattern(call.path.get("pattern", "")), call.context.cluster

    def is_leaderless(queue: Queue) -> bool:
        if cluster is None or not _needs_majority(queue) or not queue.is_replicated:
            return False
        return not cluster.maintenance.can_commit(queue) and pattern.search(queue.name)

    try:
        leaderless = await _queues_where(call, is_leaderless)
    except PatternTooSlowError:
        raise bad_request("the pattern takes too long to match") from None
    if leaderless:
        reason = "Detected quorum queues without an elected leader"
        raise failed(reason, queues=name_queues(leaderless))
    return Healthy()


@routes.add("GET /api/health/checks/node-is-quorum-critical", Right.MANAGEMENT)
async def check_quorum(call: Call) -> Healthy:
    """Fails if the built-in etcd or a quorum queue with several members would stop with this node.

    Either answer names the unreplicated queues, which stop with their node in any case.
    """
    return await _check_critical(call, is_quorum=True)


@routes.add("GET /api/health/checks/node-is-mirror-sync-critical", Right.MANAGEMENT)
async def check_mirrors(call: Call) -> Healthy:
    """Fails if this node has the only running in-sync replica of a mirrored queue.

    Either answer names the unreplicated queues, which stop with their node in any case.
    """
    return await _check_critical(call, is_quorum=False)


async def _check_critical(call: Call, *, is_quorum: bool) -> Healthy:
    cluster = call.context.cluster
    fields: dict[str, Any] = {}
    if alone := await unreplicated_queues(call):
        fields = {"unreplicated_queues": name_queues(alone), "unreplicated_queue_count": len(alone)}
    if cluster is None:
        return Healthy(reason="single node cluster", **fields)
    critical = cluster.maintenance.critical_queues()
    critical = [queue for queue in critical if _needs_majority(queue) == is_quorum]
    is_etcd_critical = is_quorum and await _is_needed_by_etcd(call)
    if not critical and not is_etcd_critical:
        return Healthy(**fields)
    visible = set(call.monitored_vhosts())
    shown = name_queues([queue for queue in critical if queue.vhost in visible])
    example = f", such as {shown[0].readable_name}" if shown else ""
    reasons = ["etcd would have no quorum without this node"] if is_etcd_critical else []
    if critical:
        reasons.insert(0, f"{len(critical)} replicated queue(s) would stop with this node{example}")
    raise failed("; ".join(reasons), queues=shown, **fields)


def _needs_majority(queue: Queue) -> bool:
    return queue.options.quorum or queue.stream is not None


async def _is_needed_by_etcd(call: Call) -> bool:
    cluster = call.context.cluster
    if cluster is None or cluster.builtin_etcd is None:
        return False
    from leveret.cluster.builtin_etcd.plan import is_critical

    return is_critical(call.node, await cluster.builtin_etcd.fresh_view())


async def unreplicated_queues(call: Call) -> list[Queue]:
    """Return the queues that only this node has, but for those that end with their connection."""
    groups = {} if call.context.cluster is None else call.context.cluster.replication.groups

    def is_only_here(queue: Queue) -> bool:
        if (group := groups.get(queue.id)) is not None:
            return group.nodes == (call.node,)
        return queue.is_local() and queue.exclusive_owner is None

    return await _queues_where(call, is_only_here)


async def _queues_where(call: Call, is_chosen: Callable[[Queue], bool]) -> list[Queue]:
    queues = all_queues_in(call.monitored_vhosts())
    return [queue async for queue in call.slicer.iterate(queues) if is_chosen(queue)]
