"""The health checks of this node's listeners and their certificates."""

import re
from functools import partial

from leveret.management.errors import bad_request
from leveret.management.handling.call import Call, whole_number
from leveret.management.http.certificates import read_expiry_times
from leveret.management.http.routing import Right, Routes
from leveret.management.json_codec import Table
from leveret.management.routes.operations.checks.answers import Healthy, failed

_DAYS = {"days": 1, "weeks": 7, "months": 30, "years": 365}
_TLS = "(s|[/+](ssl|tls))"
# Each listener's protocol, with the other spellings that RabbitMQ's tools use for it.
_SPELLINGS = {
    "amqp": "amqp0[-._]?9[-._]?1",
    "amqp/ssl": f"amqp(091)?{_TLS}",
    "mqtt": "mqtt(3[._]?1([._]?1)?|5([._]?0)?)",
    "mqtt/ssl": f"mqtt{_TLS}",
    "stomp": "stomp1[._]?[012]",
    "stomp/ssl": f"stomp{_TLS}",
    "stream": "rabbitmq[-_]stream",
    "stream/ssl": f"stream{_TLS}",
    "http": r"http1(\.1)?|http_api|management(_ui)?|ui",
    "http/prometheus": "prometheus",
    "http/web-mqtt": "web[-_]?mqtt",
    "https/web-mqtt": f"web[-_]?mqtt{_TLS}",
    "http/web-stomp": "web[-_]?stomp",
    "https/web-stomp": f"web[-_]?stomp{_TLS}",
    "clustering": "cli|distribution",
}

routes = Routes(tag="health")


def _ports(call: Call) -> list[tuple[str, int]]:
    ports = [(listener.protocol, listener.port) for listener in call.context.listeners]
    cluster = call.context.cluster
    return ports if cluster is None else [*ports, ("clustering", cluster.members.listener.port)]


def _protocol_named(name: str) -> str:
    matching = (protocol for protocol, others in _SPELLINGS.items() if re.fullmatch(others, name))
    return next(matching, name)


@routes.add("GET /api/health/checks/port-listener/{port}", Right.MANAGEMENT)
async def check_port(call: Call) -> Healthy:
    """Fails unless the broker listens on that port."""
    port, ports = whole_number("port", call.path["port"]), [port for _, port in _ports(call)]
    if port not in ports:
        raise failed("No active listener", missing=port, ports=ports)
    return Healthy(port=port)


@routes.add("GET /api/health/checks/protocol-listener/{protocol}", Right.MANAGEMENT)
async def check_protocols(call: Call) -> Healthy:
    """Fails unless the broker listens for that protocol, or for each of a comma-separated list."""
    names = call.path["protocol"].lower().split(",")
    asked = list(dict.fromkeys(_protocol_named(name.strip()) for name in names))
    active = list(dict.fromkeys(protocol for protocol, _ in _ports(call)))
    if missing := [protocol for protocol in asked if protocol not in active]:
        raise failed("No active listener", missing=missing, protocols=active)
    return Healthy(protocol=",".join(asked), protocols=active)


@routes.add("GET /api/health/checks/certificate-expiration/{within}/{unit}", Right.MANAGEMENT)
async def check_certificates(call: Call) -> Healthy:
    """Fails if a certificate that this node shows to clients, peers or etcd expires by then."""
    unit = call.path["unit"].lower()
    if unit not in _DAYS:
        raise bad_request(f"Time unit not recognised. Supported units: {', '.join(_DAYS)}.")
    days = whole_number("within", call.path["within"]) * _DAYS[unit]
    deadline = call.broker.scheduler.wall_ms() / 1000 + days * 86_400
    expired: list[Table] = []
    dates = []
    for path in call.context.certificate_paths():
        try:
            times = await call.context.run_in_thread(partial(read_expiry_times, path))
        except (OSError, ValueError):
            raise failed("The certificate's file cannot be read") from None
        if soon := [f"{at:%Y-%m-%d %H:%M:%S}" for at in times if at.timestamp() < deadline]:
            dates += soon
            shown = str(path) if call.can_monitor() else ""
            expired.append({"node": call.node, "certfile": shown, "certfile_expires_on": soon})
    if expired:
        raise failed(f"A certificate expires on {min(dates)[:10]}", expired=expired)
    return Healthy()
