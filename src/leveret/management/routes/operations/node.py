"""Routes for the overview, the nodes, feature flags and login attempts."""

import asyncio

from msgspec import Struct

from leveret.broker.definitions.parameters import CLUSTER_NAME
from leveret.management.definitions import changes
from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing, listed
from leveret.management.http.routing import Right, Routes
from leveret.management.json_codec import Table
from leveret.management.statistics.aggregation import aggregate
from leveret.management.statistics.readings import read_resources
from leveret.management.views.node import (
    Node,
    Overview,
    memory_breakdown,
    node_view,
    overview,
    stopped_node_view,
)
from leveret.management.views.stats import by_cause

_FEATURES = {
    "drop_unroutable_metric": "Unroutable messages that are dropped are counted",
    "empty_basic_get_metric": "Gets from an empty queue are counted",
    "implicit_default_bindings": "Bindings of the default exchange are implicit",
    "quorum_queue": "Queues of type quorum",
    # NServiceBus will not start without this one, which it needs only for dead-lettering.
    "stream_queue": "At-least-once dead-lettering, which RabbitMQ ties to streams; no streams",
    "user_limits": "Limits on a user's connections and channels",
    "virtual_host_metadata": "Descriptions and tags of virtual hosts",
}

_SUMS = ("message_stats", "churn_rates", "queue_totals", "object_totals", "listeners", "contexts")

routes = Routes()


class ClusterName(Struct):
    name: str


class Memory(Struct):
    memory: Table


class FeatureFlag(Struct):
    name: str
    desc: str
    doc_url: str = ""
    state: str = "enabled"
    stability: str = "stable"
    provided_by: str = "leveret"


class OAuth(Struct):
    oauth_enabled: bool = False
    enable_uaa: bool = False
    uaa_client_id: str = ""
    uaa_location: str = ""


class LoginAttempts(Struct):
    protocol: str
    auth_attempts: int
    auth_attempts_failed: int
    auth_attempts_succeeded: int


class DiscardTotals(Struct):
    total: dict[str, int]
    vhosts: dict[str, dict[str, int]]


@routes.add("GET /api/overview", Right.MANAGEMENT)
async def get_overview(call: Call) -> Overview:
    """Show versions, totals and rates."""
    local, results = await asyncio.gather(overview(call), call.gather(Overview))
    total = aggregate(local, results.values(), _SUMS)
    total.object_totals.exchanges = local.object_totals.exchanges  # Every node knows them all.
    total.object_totals.queues = local.object_totals.queues
    return total


@routes.add("GET /api/discards", Right.MANAGEMENT)
async def get_discards(call: Call) -> DiscardTotals:
    """Count the messages that were discarded since the start, by cause."""
    visible = call.monitored_vhosts()
    vhosts = {vhost.name: by_cause(vhost.discards.by_cause) for vhost in visible}
    total = by_cause(call.broker.discards.by_cause)
    if not call.can_monitor():
        total = {cause: sum(counts.get(cause, 0) for counts in vhosts.values()) for cause in total}
    results = await call.gather(DiscardTotals)
    return aggregate(DiscardTotals(total, vhosts), results.values(), ("total", "vhosts"))


@routes.add("GET /api/cluster-name", Right.MANAGEMENT)
async def get_cluster_name(call: Call) -> ClusterName:
    """Show the cluster's name, which clients and dashboards are told."""
    return ClusterName(call.broker.parameters.cluster_name())


@routes.add("PUT /api/cluster-name", Right.ADMINISTRATOR)
async def put_cluster_name(call: Call, body: ClusterName) -> None:
    """Set the cluster's name, which clients and dashboards are told."""
    parameter = changes.read_parameter("", "", CLUSTER_NAME, body.name)
    await call.wait(changes.put_parameter(call.broker, parameter))


@routes.add("GET /api/nodes", Right.MONITORING)
async def list_nodes(call: Call) -> Listing[Node]:
    """List all nodes. One that does not answer has `running` false."""
    views = {call.node: [await node_view(call)]} | await call.gather(list[Node])
    nodes = sorted([call.node, *call.other_nodes])
    absent = {node: [await stopped_node_view(call, node)] for node in nodes if node not in views}
    return listed([view for node in nodes for view in (views | absent)[node]])


@routes.add("GET /api/nodes/{node}", Right.MONITORING, query=("memory",))
async def get_node(call: Call) -> Node:
    """Show a node's memory, disk, descriptors and alarms."""
    node = call.path["node"]
    if node not in call.other_nodes:
        call.forward_if_remote(node)
        return await node_view(call)
    return (await call.gather(Node, [node])).get(node) or await stopped_node_view(call, node)


@routes.add("GET /api/nodes/{node}/memory", Right.MONITORING)
async def get_memory(call: Call) -> Memory:
    """Show how much of a node's memory holds messages."""
    call.forward_if_remote(call.path["node"])
    return Memory(memory_breakdown(call, (await read_resources(call.context)).memory_bytes))


@routes.add("GET /api/extensions", Right.MANAGEMENT)
async def list_extensions(call: Call) -> list[Table]:
    """List the extensions of RabbitMQ's web UI, of which Leveret has none."""
    return []


@routes.add("GET /api/feature-flags", Right.ADMINISTRATOR)
async def list_feature_flags(call: Call) -> Listing[FeatureFlag]:
    """List the RabbitMQ feature flags that apply here. They are always enabled."""
    return listed(FeatureFlag(name, description) for name, description in _FEATURES.items())


@routes.add("PUT /api/feature-flags/{name}/enable", Right.ADMINISTRATOR)
async def enable_feature_flag(call: Call) -> None:
    """Do nothing for a listed flag, and refuse any other."""
    if call.path["name"] not in _FEATURES:
        raise bad_request("unsupported")


@routes.add("GET /api/auth", Right.ANYONE)
async def get_oauth(call: Call) -> OAuth:
    """Report that OAuth 2 is off."""
    return OAuth()


@routes.add("GET /api/auth/attempts/{node}", Right.MONITORING)
async def list_login_attempts(call: Call) -> Listing[LoginAttempts]:
    """Count a node's logins by protocol."""
    call.forward_if_remote(call.path["node"])
    counts = call.shared.logins() - call.shared.logins_at_reset
    protocols = call.shared.login_protocols()
    pairs = {name: (counts[name, False], counts[name, True]) for name in protocols}
    return listed(LoginAttempts(name, sum(pair), *pair) for name, pair in pairs.items())


@routes.add("DELETE /api/auth/attempts/{node}", Right.MONITORING)
async def reset_login_attempts(call: Call) -> None:
    """Count logins from zero again."""
    call.forward_if_remote(call.path["node"])
    call.shared.logins_at_reset = call.shared.logins()
