"""The list of conditions, and the health checks of a node and of its cluster."""

from msgspec.structs import replace

from leveret.broker.flow_control import LOW_ON_DISK
from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.health.conditions import CONDITIONS, Condition
from leveret.management.health.readiness import (
    is_at_connection_limit,
    out_of_service_reason,
    unready_reason,
)
from leveret.management.http.routing import Right, Routes
from leveret.management.json_codec import Table
from leveret.management.routes.operations.checks.answers import Healthy, failed

_ETCD_OUTAGES = ("etcd_unavailable", "etcd_alarm")

routes = Routes(tag="health")


@routes.add("GET /api/health/conditions", Right.MANAGEMENT, query=("severity", "ignore"))
async def list_conditions(call: Call) -> list[Condition]:
    """List the states in which clients are refused or data is at risk, errors first."""
    severity = call.query.get("severity", "warning")
    if severity not in ("error", "warning"):
        raise bad_request("severity must be 'error' or 'warning'")
    ignored = {name for names in call.all_values("ignore") for name in names.split(",") if name}
    if unknown := ignored - CONDITIONS.keys():
        raise bad_request(f"there is no condition '{min(unknown)}'")
    health = call.shared.health
    await health.refresh()
    conditions = [
        condition
        for condition in health.all_conditions(with_peers=bool(call.other_nodes))
        if condition.name not in ignored and condition.severity in ("error", severity)
    ]
    return conditions if call.can_monitor() else _without_others_names(call, conditions)


def _without_others_names(call: Call, conditions: list[Condition]) -> list[Condition]:
    """Keep only the names of the user's own queues, and drop warnings about others' alone."""
    visible = []
    for condition in conditions:
        own = [
            queue for queue in condition.queues if call.user.can_access_vhost(queue.virtual_host)
        ]
        if own or not condition.queues or condition.severity == "error":
            visible.append(replace(condition, detail="", queues=own))
    return visible


@routes.add("GET /api/health/checks/conditions", Right.MANAGEMENT, query=("severity", "ignore"))
async def check_conditions(call: Call) -> Healthy:
    """Fails while clients are refused or data is at risk, on any node."""
    if conditions := await list_conditions(call):
        sentences = dict.fromkeys(f"{each.name}: {each.sentence}" for each in conditions)
        raise failed(" ".join(sentences), conditions=conditions)
    return Healthy()


def require_no_resource_alarm(call: Call, *, is_local: bool = False) -> None:
    flow_control, cluster = call.broker.flow_control, call.context.cluster
    by_node = {call.node: flow_control.local_alarm}
    if cluster is not None and not is_local:
        by_node |= {name: peer.alarm for name, peer in cluster.members.peers.items()}
    alarms: list[Table] = [
        {"node": node, "resource": "disk" if alarm == LOW_ON_DISK else "memory"}
        for node, alarm in by_node.items()
        if alarm is not None
    ]
    if alarms:
        raise failed(f"The broker is {flow_control.alarm}", alarms=alarms)


def _etcd_outage(call: Call) -> Condition | None:
    return next(filter(None, map(call.shared.health.active.get, _ETCD_OUTAGES)), None)


@routes.add("GET /api/health/checks/alarms", Right.MANAGEMENT)
async def check_alarms(call: Call) -> Healthy:
    """Fails while any node is low on disk or memory, or etcd is down or refuses writes."""
    require_no_resource_alarm(call)
    if (outage := _etcd_outage(call)) is not None:
        raise failed(outage.sentence, alarms=[{"node": call.node, "resource": "etcd"}])
    return Healthy()


@routes.add("GET /api/healthchecks/node", Right.MANAGEMENT)
@routes.add("GET /api/health/checks/local-alarms", Right.MANAGEMENT)
async def check_local_alarms(call: Call) -> Healthy:
    """Fails while this node is low on disk or memory."""
    require_no_resource_alarm(call, is_local=True)
    return Healthy()


@routes.add("GET /api/healthchecks/node/{node}", Right.MANAGEMENT)
async def check_node(call: Call) -> Healthy:
    """Fails while that node is down, or low on disk or memory."""
    node, cluster = call.path["node"], call.context.cluster
    peer = None if cluster is None else cluster.members.peers.get(node)
    if peer is not None and not peer.is_up:
        raise failed(f"Node '{node}' is down or inaccessible")
    call.forward_if_remote(node)
    return await check_local_alarms(call)


@routes.add("GET /api/health/checks/metadata-store/initialized", Right.MANAGEMENT)
async def check_metadata_store(call: Call) -> Healthy:
    """Fails while definitions cannot change, since etcd is down or refuses writes."""
    if (outage := _etcd_outage(call)) is not None:
        raise failed(outage.sentence)
    return Healthy()


@routes.add("GET /api/health/checks/metadata-store/initialized/with-data", Right.MANAGEMENT)
async def check_metadata_store_with_data(call: Call) -> Healthy:
    """Fails while etcd is down or refuses writes, or if there is no virtual host."""
    if not call.broker.vhosts:
        raise failed("There is no virtual host")
    return await check_metadata_store(call)


@routes.add("GET /api/health/checks/reached-target-cluster-size", Right.MANAGEMENT)
async def check_cluster_size(call: Call) -> Healthy:
    """Fails while a member of the cluster is down or out of reach."""
    peers = call.shared.peers
    online, target = 1 + sum(map(peers.is_up, peers.names())), len(call.members())
    if online < target:
        reason = f"target cluster size not reached: {online} of {target} nodes are online"
        raise failed(reason, online=online, target=target)
    return Healthy()


@routes.add("GET /api/health/checks/is-in-service", Right.MANAGEMENT)
async def check_in_service(call: Call) -> Healthy:
    """Fails while this node of a cluster is paused or drained."""
    if (reason := out_of_service_reason(call.context)) is not None:
        raise failed(reason)
    return Healthy()


@routes.add("GET /api/health/checks/below-node-connection-limit", Right.MANAGEMENT)
async def check_connection_limit(call: Call) -> Healthy:
    """Fails while this node is at its limit on connections."""
    if is_at_connection_limit(call.context):
        raise failed("node connection limit is reached")
    return Healthy()


@routes.add("GET /api/health/checks/ready-to-serve-clients", Right.MANAGEMENT)
async def check_ready(call: Call) -> Healthy:
    """Fails while the node is starting, out of service, or at its limit on connections."""
    if (reason := unready_reason(call.context)) is not None:
        raise failed(reason)
    return Healthy()
