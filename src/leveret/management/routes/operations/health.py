"""Routes for health checks. Each answers 200, or 503 with the reason."""

from msgspec import UNSET, Struct, UnsetType

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.flow_control import LOW_ON_DISK
from leveret.broker.session import queue_operations
from leveret.management.errors import ApiError, bad_request
from leveret.management.handling.call import Call, whole_number
from leveret.management.http.certificates import read_expiry_times
from leveret.management.http.routing import Right, Routes
from leveret.management.json_codec import Table
from leveret.management.messages.session import open_session
from leveret.management.views.topology import queue_type
from leveret.message.message import Message, make_address
from leveret.message.table import encode_table

_TEST_QUEUE = "aliveness-test"
_CRITICAL_SHOWN = 100
_DAYS = {"days": 1, "weeks": 7, "months": 30, "years": 365}
_PROTOCOLS = {
    "amqp091": "amqp", "amqps": "amqp/ssl", "amqp091/ssl": "amqp/ssl",
    "mqtts": "mqtt/ssl", "web-mqtt": "http/web-mqtt", "web-mqtt/ssl": "https/web-mqtt",
    "stomps": "stomp/ssl", "web-stomp": "http/web-stomp", "web-stomp/ssl": "https/web-stomp",
}  # fmt: skip

routes = Routes()


class Healthy(Struct):
    status: str = "ok"
    port: int | UnsetType = UNSET
    protocol: str | UnsetType = UNSET


class Unhealthy(Struct):
    reason: str
    status: str = "failed"
    alarms: list[Table] | UnsetType = UNSET
    queues: list[Table] | UnsetType = UNSET
    missing: int | str | UnsetType = UNSET
    ports: list[int] | UnsetType = UNSET
    protocols: list[str] | UnsetType = UNSET


def _require_no_alarm(call: Call, *, is_local: bool = False) -> None:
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
        raise ApiError(503, Unhealthy(f"The broker is {flow_control.alarm}", alarms=alarms))


def _require_in_service(call: Call) -> None:
    if call.broker.pause_reason is not None:
        raise ApiError(503, Unhealthy(call.broker.pause_reason))
    cluster = call.context.cluster
    if cluster is not None and cluster.maintenance.is_node_drained(call.node):
        raise ApiError(503, Unhealthy(f"Node '{call.node}' has been drained"))


@routes.add("GET /api/aliveness-test/{vhost}", Right.MANAGEMENT)
async def check_aliveness(call: Call) -> Healthy:
    """Declare the queue `aliveness-test`, publish a message to it and get one back.

    In a cluster each node has its own queue, whose name ends in the node's name.
    """
    _require_no_alarm(call)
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
        await call.wait(queue.committed)
    async with open_session(call) as session:
        await session.publish(Message(make_address("", name), bytes(2), b""), b"test_message")
        if await session.get(name, auto_ack=True) is None:
            raise ApiError(503, Unhealthy("The test message did not come back"))
    return Healthy()


@routes.add("GET /api/health/checks/alarms", Right.MANAGEMENT)
async def check_alarms(call: Call) -> Healthy:
    """Fails while any node is low on disk or memory."""
    _require_no_alarm(call)
    return Healthy()


@routes.add("GET /api/healthchecks/node", Right.MANAGEMENT)
@routes.add("GET /api/health/checks/local-alarms", Right.MANAGEMENT)
async def check_local_alarms(call: Call) -> Healthy:
    """Fails while this node is low on disk or memory."""
    _require_no_alarm(call, is_local=True)
    return Healthy()


@routes.add("GET /api/healthchecks/node/{node}", Right.MANAGEMENT)
async def check_node(call: Call) -> Healthy:
    """Fails while that node is down, or low on disk or memory."""
    node, cluster = call.path["node"], call.context.cluster
    peer = None if cluster is None else cluster.members.peers.get(node)
    if peer is not None and not peer.is_up:
        raise ApiError(503, Unhealthy(f"Node '{node}' is down or inaccessible"))
    call.forward_if_remote(node)
    return await check_local_alarms(call)


@routes.add("GET /api/health/checks/node-is-quorum-critical", Right.MANAGEMENT)
async def check_quorum(call: Call) -> Healthy:
    """Fails if a quorum queue with several members would stop with this node."""
    return _check_critical(call, "quorum")


@routes.add("GET /api/health/checks/node-is-mirror-sync-critical", Right.MANAGEMENT)
async def check_mirrors(call: Call) -> Healthy:
    """Fails if this node has the only running in-sync replica of a mirrored queue."""
    return _check_critical(call, "classic")


def _check_critical(call: Call, kind: str) -> Healthy:
    cluster = call.context.cluster
    critical = [] if cluster is None else cluster.maintenance.critical_queues()
    critical = [queue for queue in critical if queue_type(queue) == kind]
    if not critical:
        return Healthy()
    visible = set(call.monitored_vhosts())
    shown: list[Table] = [
        {
            "name": queue.name,
            "virtual_host": queue.vhost.name,
            "readable_name": queue.description(),
            "type": kind,
        }
        for queue in [queue for queue in critical if queue.vhost in visible][:_CRITICAL_SHOWN]
    ]
    example = f", such as {shown[0]['readable_name']}" if shown else ""
    reason = f"{len(critical)} replicated queue(s) would stop with this node{example}"
    raise ApiError(503, Unhealthy(reason, queues=shown))


@routes.add("GET /api/health/checks/virtual-hosts", Right.MANAGEMENT)
async def check_running(call: Call) -> Healthy:
    """Always passes: a virtual host cannot stop while its broker runs."""
    return Healthy()


@routes.add("GET /api/health/checks/is-in-service", Right.MANAGEMENT)
async def check_in_service(call: Call) -> Healthy:
    """Fails while this node of a cluster is paused or drained."""
    _require_in_service(call)
    return Healthy()


@routes.add("GET /api/health/checks/ready-to-serve-clients", Right.MANAGEMENT)
async def check_ready(call: Call) -> Healthy:
    """Fails while the node is starting, out of service, or at its limit on connections."""
    _require_in_service(call)
    if not any(listener.protocol.startswith("amqp") for listener in call.context.listeners):
        raise ApiError(503, Unhealthy("The broker is still starting"))
    if len(call.broker.clients) >= call.context.connections_max:
        raise ApiError(503, Unhealthy("The limit on connections is reached"))
    return Healthy()


@routes.add("GET /api/health/checks/port-listener/{port}", Right.MANAGEMENT)
async def check_port(call: Call) -> Healthy:
    """Fails unless the broker listens on that port."""
    port = whole_number("port", call.path["port"])
    ports = [listener.port for listener in call.context.listeners]
    if port not in ports:
        raise ApiError(503, Unhealthy("No active listener", missing=port, ports=ports))
    return Healthy(port=port)


@routes.add("GET /api/health/checks/protocol-listener/{protocol}", Right.MANAGEMENT)
async def check_protocol(call: Call) -> Healthy:
    """Fails unless the broker listens for that protocol."""
    asked = call.path["protocol"].lower()
    protocol = _PROTOCOLS.get(asked, asked)
    active = [listener.protocol for listener in call.context.listeners]
    if protocol not in active:
        raise ApiError(503, Unhealthy("No active listener", missing=protocol, protocols=active))
    return Healthy(protocol=protocol)


@routes.add("GET /api/health/checks/certificate-expiration/{within}/{unit}", Right.MANAGEMENT)
async def check_certificates(call: Call) -> Healthy:
    """Fails if a certificate of the server's chain expires within that time."""
    if call.path["unit"] not in _DAYS:
        raise bad_request(f"Time unit not recognised. Supported units: {', '.join(_DAYS)}.")
    days = whole_number("within", call.path["within"]) * _DAYS[call.path["unit"]]
    path = call.context.certificate_path
    try:
        times = await call.context.run_in_thread(lambda: read_expiry_times(path)) if path else []
    except (OSError, ValueError):
        raise ApiError(503, Unhealthy("The certificate's file cannot be read")) from None
    for expiry in times:
        if expiry.timestamp() < call.broker.scheduler.wall_ms() / 1000 + days * 86_400:
            raise ApiError(503, Unhealthy(f"A certificate expires on {expiry:%Y-%m-%d}"))
    return Healthy()
