"""Routes that add and remove the replicas of queues, and move their leaders."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, field

from leveret.broker.errors import RefusalError
from leveret.broker.inspection.delayed import delay_queue_of
from leveret.broker.patterns import Pattern, PatternTooSlowError
from leveret.broker.queue.queue import Queue
from leveret.management.errors import bad_request, unavailable
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes
from leveret.management.routes.operations.checks.queues import unreplicated_queues
from leveret.management.routes.operations.members import QueueOnOneNode, member_in_path
from leveret.management.routes.operations.relocation import move_to_other_nodes
from leveret.management.routes.topology.exchanges import exchange_in_path
from leveret.management.routes.topology.queues import queue_in_path
from leveret.management.statistics.readings import queues_in
from leveret.management.views.replicas import group_of, moving_to, node_of, replica_status
from leveret.management.views.topology import kind_and_name

if TYPE_CHECKING:
    from leveret.cluster.replication.maintenance import Maintenance

_AT_ONCE = 32
_DRAIN_SECONDS = 30

routes = Routes()


class Member(Struct):
    node: str


class Promotion(Member):
    """The node that is to lead. With `force`, messages that its replica lacks are lost."""

    force: bool = False


class Growth(Struct):
    """Selects the queues to grow. `even` takes only those with an even number of members."""

    vhost_pattern: str = ""
    queue_pattern: str = ""
    strategy: Literal["all", "even"] = "all"


class Outcome(Struct):
    """The result for one queue. `size` counts its members, and `problem` is empty on success."""

    # Two schemas are called Outcome, so the published name of each includes its module's.
    __module__ = "leveret.management.routes.replicas"

    vhost: str
    name: str
    size: int
    problem: str


class KeptQueue(QueueOnOneNode):
    """A queue, or a delayed exchange, that a drained node still serves."""

    is_replicated: bool  # Whether it has a member on another node.
    moving_to: str  # The node that it is on its way to, if any.
    problem: str  # Why it could not be moved, if that was asked for.


class ReplicaState(Struct):
    """One member of a quorum queue, in Raft's words. One that is not in sync is `promotable`."""

    node: str = field(name="Node Name")
    state: Literal["leader", "follower", "noproc"] = field(name="Raft State")
    membership: Literal["voter", "promotable"] = field(name="Membership")
    term: int = field(name="Term")


def _maintenance(call: Call) -> "Maintenance":
    if call.context.cluster is None:
        raise bad_request("the broker is not in a cluster")
    return call.context.cluster.maintenance


async def _replicated(call: Call, vhost_pattern: str = "", queue_pattern: str = "") -> list[Queue]:
    vhosts, names = Pattern(vhost_pattern), Pattern(queue_pattern)
    try:
        queues = queues_in(vhost for vhost in call.vhosts() if vhosts.search(vhost.name))
        return [
            queue
            async for queue in call.slicer.iterate(queues)
            if queue.is_replicated and names.search(queue.name)
        ]
    except PatternTooSlowError:
        raise bad_request("a pattern takes too long to match") from None


async def _change_each(
    call: Call, queues: list[Queue], change: Callable[[Queue, str], Awaitable[None]], node: str
) -> list[Outcome]:
    remaining, outcomes = iter(queues), list[Outcome]()

    async def work() -> None:
        for queue in remaining:
            problem = ""
            try:
                await change(queue, node)
            except RefusalError as refusal:
                problem = refusal.detail
            size = len(replica_status(call, queue).members)
            outcomes.append(Outcome(queue.vhost.name, queue.name, size, problem))

    await asyncio.gather(*[work() for _ in range(_AT_ONCE)])
    return sorted(outcomes, key=lambda outcome: (outcome.vhost, outcome.name))


@routes.add("GET /api/queues/quorum/{vhost}/{name}/status", Right.MANAGEMENT)
async def list_members(call: Call) -> list[ReplicaState]:
    """List the members of a quorum queue. As in RabbitMQ, a classic queue gets 503."""
    queue = queue_in_path(call)
    if not queue.options.quorum:
        raise unavailable("classic_queue_not_supported")
    replicas, group = replica_status(call, queue), group_of(call, queue)
    up = [node for node in replicas.members if node == call.node or call.shared.peers.is_up(node)]
    leader = queue.owner_node if group is None else group.leader
    voters = replicas.members if group is None else group.in_sync.values()
    return [
        ReplicaState(
            node,
            "noproc" if node not in up else "leader" if node == leader else "follower",
            "voter" if node in voters else "promotable",
            1 if group is None else group.epoch,
        )
        for node in replicas.members
    ]


@routes.add("POST /api/queues/quorum/{vhost}/{name}/replicas/add", Right.ADMINISTRATOR)
async def add_member(call: Call, body: Member) -> None:
    """Add a replica of a quorum queue on that node. The replica then catches up."""
    queue = queue_in_path(call)
    if call.context.cluster is None and queue.options.quorum and body.node == call.node:
        return  # It is the one member already.
    await _maintenance(call).add_replica(queue, body.node)
    call.record("replica.added", queue.name, on_node=body.node)


@routes.add("DELETE /api/queues/quorum/{vhost}/{name}/replicas/delete", Right.ADMINISTRATOR)
async def delete_member(call: Call, body: Member) -> None:
    """Remove a quorum queue's replica on that node."""
    await _maintenance(call).remove_replica(queue_in_path(call), body.node)
    call.record("replica.removed", call.path["name"], on_node=body.node)


@routes.add("POST /api/queues/quorum/replicas/on/{node}/grow", Right.ADMINISTRATOR)
async def grow(call: Call, body: Growth) -> list[Outcome]:
    """Add a replica on that node to each matching quorum queue."""
    node = member_in_path(call)
    if call.context.cluster is None:
        return []  # A single broker is a member of every queue.
    maintenance = _maintenance(call)

    def is_chosen(queue: Queue) -> bool:
        members = replica_status(call, queue).members
        is_lacking = node not in members and (body.strategy == "all" or len(members) % 2 == 0)
        return queue.options.quorum and is_lacking

    matching = await _replicated(call, body.vhost_pattern, body.queue_pattern)
    chosen = list(filter(is_chosen, matching))
    call.record("replicas.grown", node, queues=len(chosen))
    return await _change_each(call, chosen, maintenance.add_replica, node)


@routes.add("DELETE /api/queues/quorum/replicas/on/{node}/shrink", Right.ADMINISTRATOR)
async def shrink(call: Call) -> list[Outcome]:
    """Remove that node's replica of every quorum queue."""
    node, maintenance = member_in_path(call), _maintenance(call)
    quorum = [queue for queue in await _replicated(call) if queue.options.quorum]
    chosen = [queue for queue in quorum if node in replica_status(call, queue).members]
    call.record("replicas.shrunk", node, queues=len(chosen))
    return await _change_each(call, chosen, maintenance.remove_replica, node)


@routes.add("POST /api/queues/{vhost}/{name}/promote", Right.ADMINISTRATOR)
async def promote_in_queue(call: Call, body: Promotion) -> None:
    """Make that node the leader of a replicated queue."""
    await _promote(call, queue_in_path(call), body)


@routes.add("POST /api/exchanges/{vhost}/{name}/promote", Right.ADMINISTRATOR)
async def promote_in_exchange(call: Call, body: Promotion) -> None:
    """Make that node the leader of the messages that a delayed exchange holds."""
    await _promote(call, delay_queue_of(exchange_in_path(call)), body)


async def _promote(call: Call, queue: Queue, body: Promotion) -> None:
    maintenance = _maintenance(call)
    await (maintenance.force_promote if body.force else maintenance.hand_over)(queue, body.node)
    call.record("replica.promoted", call.path["name"], on_node=body.node, force=body.force)


@routes.add(
    "POST /api/rebalance/queues",
    Right.ADMINISTRATOR,
    query=("type", "vhost_pattern", "queue_pattern"),
)
async def rebalance_queues(call: Call) -> None:
    """Even out which nodes lead the replicated queues."""
    kind, query = call.query.get("type", "all"), call.query
    if kind not in ("all", "quorum", "classic", "stream"):
        raise bad_request("type must be 'all', 'quorum', 'classic' or 'stream'")
    queues = await _replicated(call, query.get("vhost_pattern", ""), query.get("queue_pattern", ""))
    if kind != "all":
        queues = [queue for queue in queues if queue.options.queue_type == kind]
    if queues:
        call.record("leaders.rebalanced", moved=await _maintenance(call).rebalance(queues))


@routes.add("POST /api/nodes/{node}/drain", Right.ADMINISTRATOR, query=("move_unreplicated",))
async def drain(call: Call) -> list[KeptQueue]:
    """Move leaders off that node and place nothing new on it.

    List the queues that will go down with it: unreplicated ones, and those no replica can take.
    With `move_unreplicated`, the unreplicated ones begin to move to the other nodes.
    """
    call.forward_if_remote(member_in_path(call))
    moves_unreplicated = call.flag("move_unreplicated")
    call.record("node.drained", call.node)
    cluster = call.context.cluster
    kept = [] if cluster is None else await cluster.maintenance.drain(_DRAIN_SECONDS)
    alone = await unreplicated_queues(call)
    problems = await move_to_other_nodes(call, alone) if moves_unreplicated else {}
    is_replicated = dict.fromkeys(kept, True) | dict.fromkeys(alone, False)

    def view(queue: Queue) -> KeptQueue:
        # A quick move may have ended already.
        place = moving_to(call, queue) or node_of(call, queue)
        return KeptQueue(
            queue.vhost.name,
            *kind_and_name(queue),
            has_stale_copy=False,
            is_replicated=is_replicated[queue],
            moving_to="" if place == call.node else place,
            problem=problems.get(queue, ""),
        )

    return [view(queue) async for queue in call.slicer.iterate(is_replicated) if not queue.deleted]


@routes.add("POST /api/nodes/{node}/revive", Right.ADMINISTRATOR)
async def revive(call: Call) -> None:
    """Let a drained node lead again."""
    call.forward_if_remote(member_in_path(call))
    if call.context.cluster is not None:
        _maintenance(call).revive()
    call.record("node.revived", call.node)
