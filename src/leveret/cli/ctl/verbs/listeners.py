"""Verbs that list and check the ports on which a node listens."""

import socket
from urllib.parse import urlsplit

from leveret.cli.ctl.output import Table, Value, paragraphs
from leveret.cli.ctl.verb import Invocation, Item, Verb
from leveret.cli.ctl.verbs.checks import failure_of
from leveret.cli.ctl.verbs.node import describe_listener, listener_of, node_name
from leveret.cli.errors import CommandError, ExitStatus
from leveret.client.errors import describe_os_error

_LOOPBACK_OF = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def _listeners_of(call: Invocation) -> tuple[str, list[Item]]:
    overview = call.api.get("overview?scope=node&columns=node,listeners")
    if "listeners" not in overview:
        raise CommandError("only a user with the tag monitoring or administrator sees listeners")
    return overview["node"], [listener_of(item) for item in overview["listeners"]]


def _list(call: Invocation) -> Table | Value:
    node, listeners = _listeners_of(call)
    if call["formatter"] in ("csv", "pretty_table") and listeners:
        return Table(list(listeners[0]), [list(listener.values()) for listener in listeners])
    lines = [describe_listener(listener, "Interface") for listener in listeners]
    data = {"result": "ok", "node": node, "listeners": listeners}
    return paragraphs([lines or [f"Node {node} reported no enabled listeners."]], data)


def _check_connectivity(call: Invocation) -> Value:
    node, listeners = _listeners_of(call)
    if not any(listener["protocol"].startswith("amqp") for listener in listeners):
        raise CommandError(f"Node {node} does not listen for AMQP yet", data={"node": node})
    # Through the control socket, the node is on this machine.
    host = call["address"] or (
        None if call.api.data_dir else urlsplit(call.api.description).hostname
    )
    failures, problems = [], []
    for listener in listeners:
        interface, port = listener["interface"].strip("[]"), listener["port"]
        target = host or _LOOPBACK_OF.get(interface, interface)
        try:
            socket.create_connection((target, port), call["timeout"] / (len(listeners) + 1)).close()
        except (OSError, UnicodeError) as error:
            cause = describe_os_error(error) if isinstance(error, OSError) else "not a host's name"
            failures.append(listener)
            problems.append(f"{listener['protocol']} at {target} port {port} ({cause})")
    if failures:
        problem = f"Connection to listeners on node {node} failed: {', '.join(problems)}"
        raise CommandError(problem, data={"node": node, "failures": failures})
    ports = ", ".join(map(str, sorted(listener["port"] for listener in listeners)))
    text = f"Successfully connected to ports {ports} on node {node}"
    return paragraphs([[text]], {"result": "ok", "node": node, "listeners": listeners})


def _check_port(call: Invocation) -> Value:
    port = call.positive("port", ExitStatus.BAD_DATA)
    return _require_listener(call, "port", port, "that use the following ports")


def _check_protocol(call: Invocation) -> Value:
    return _require_listener(call, "protocol", call["protocol"], "for the following protocols")


def _require_listener(call: Invocation, kind: str, wanted: int | str, others: str) -> Value:
    node = node_name(call)
    if failure := failure_of(call, call.path(f"{kind}-listener/{{name}}", name=str(wanted))):
        missing, found = failure["missing"], failure[f"{kind}s"]
        missing = ",".join(missing) if isinstance(missing, list) else str(missing)
        raise CommandError(
            f"No listener for {kind} {missing} is active on node {node}. "
            f"Found listeners {others}: {', '.join(map(str, sorted(found)))}",
            data={"missing": missing, f"{kind}s": found},
        )
    text = f"A listener for {kind} {wanted} is running on node {node}."
    return paragraphs([[text]], {"result": "ok", "node": node, kind: str(wanted)})


VERBS = [
    Verb("listeners", "List this node's listeners", "Asking {where} for its listeners ...", _list),
    Verb(
        "check_port_connectivity",
        "Fail unless each listener accepts a TCP connection",
        "Testing TCP connections to all active listeners of {where} ...",
        _check_connectivity,
        {"address": None},
        timeout_s=30,
    ),
    Verb(
        "check_port_listener port",
        "Fail unless this node listens on a port",
        "Asking {where} if there's an active listener on port {port} ...",
        _check_port,
    ),
    Verb(
        "check_protocol_listener protocol",
        "Fail unless this node listens for a protocol",
        "Asking {where} if there's an active listener for protocol {protocol} ...",
        _check_protocol,
    ),
]
