"""Verbs for the nodes of a cluster."""

from leveret.cli.api import ApiError
from leveret.cli.confirming import require_yes
from leveret.cli.ctl.output import Value
from leveret.cli.ctl.verb import Invocation, Item, Verb
from leveret.cli.ctl.verbs.conditions import describe_conditions, fetch_conditions
from leveret.cli.ctl.verbs.node import (
    alarms_of,
    describe_alarm,
    describe_listener,
    listener_of,
    report,
)
from leveret.cli.errors import CommandError, ExitStatus
from leveret.cli.text import print_notice

_LOSSES_SHOWN = 50
_KINDS = {"queue": "the queue", "exchange": "the messages that wait in the exchange"}


def _cluster_status(call: Invocation) -> Value:
    """Report the cluster with rabbitmqctl's JSON keys. Every node counts as a disk node."""
    overview, nodes = call.get("overview"), call.get("nodes")
    running = [node for node in nodes if node["running"]]
    listeners = [listener_of(item) for item in overview["listeners"]]
    status: Item = {
        "cluster_name": overview["cluster_name"],
        "disk_nodes": [node["name"] for node in nodes],
        "ram_nodes": [],
        "running_nodes": [node["name"] for node in running],
        "paused_nodes": {node["name"]: node["paused"] for node in running if node["paused"]},
        "maintenance_status": {
            node["name"]: "under maintenance" if node["being_drained"] else "not under maintenance"
            for node in running
        },
        "zones": {node["name"]: node["zone"] for node in nodes if node.get("zone")},
        "etcd_members": {
            node["name"]: {"role": node["etcd_role"], "version": node["etcd_version"]}
            for node in nodes
            if node.get("etcd_role")
        },
        "queues": {node["name"]: node["queues"] for node in nodes},
        "versions": {
            node["name"]: {
                "rabbitmq_name": overview["product_name"],
                "rabbitmq_version": overview["rabbitmq_version"],
                "product_version": node["applications"][0]["version"],
            }
            for node in running
        },
        "alarms": [alarm for node in running for alarm in alarms_of(node)],
        "conditions": fetch_conditions(call),
        "partitions": {node["name"]: node["partitions"] for node in running if node["partitions"]},
        "listeners": {
            node["name"]: [listener for listener in listeners if listener["node"] == node["name"]]
            for node in running
        },
    }
    return report(_sections(status, listeners), status)


def _sections(status: Item, listeners: list[Item]) -> dict[str, list[str]]:
    optional = {
        "Zones": [f"Node: {node}, zone: {zone}" for node, zone in status["zones"].items()],
        "Members of etcd": [
            f"Node: {node}, role: {member['role']}, version: {member['version'] or 'unknown'}"
            for node, member in status["etcd_members"].items()
        ],
    }
    return {
        "Basics": [f"Cluster name: {status['cluster_name']}"],
        "Disk Nodes": status["disk_nodes"],
        "Running Nodes": status["running_nodes"],
        "Paused Nodes": list(status["paused_nodes"].values()),
        **{title: lines for title, lines in optional.items() if lines},
        "Queues": [f"Node: {node}, queues: {count}" for node, count in status["queues"].items()],
        "Versions": [
            f"{node}: {version['rabbitmq_name']} {version['product_version']}"
            for node, version in status["versions"].items()
        ],
        "Maintenance status": [
            f"Node: {node}, status: {state}" for node, state in status["maintenance_status"].items()
        ],
        "Alarms": list(map(describe_alarm, status["alarms"])),
        "Conditions": describe_conditions(status["conditions"]),
        "Network Partitions": [
            f"Node {node} cannot communicate with {', '.join(others)}"
            for node, others in status["partitions"].items()
        ],
        "Listeners": [
            f"Node: {listener['node']}, {describe_listener(listener)}" for listener in listeners
        ],
    }


def _forget(call: Invocation) -> None:
    if call.get("nodes/{member}")["running"]:
        raise CommandError(
            f"node '{call['member']}' is running; stop it first", ExitStatus.UNAVAILABLE
        )
    _print_losses(call.get(f"nodes/{{member}}/holdings?page=1&page_size={_LOSSES_SHOWN}"))
    others = [node for node in call.get("nodes") if node["name"] != call["member"]]
    if len(others) == 2 and any(node.get("etcd_role") for node in others):
        print_notice("Two nodes would be left, and etcd stops if either of them fails.")
    confirm(call, f"Forget node '{call['member']}' for good?")
    try:
        call.delete("nodes/{member}")
    except ApiError as error:
        raise CommandError(str(error), ExitStatus.UNAVAILABLE) from None


def _print_losses(page: Item) -> None:
    if not page["items"]:
        print_notice("No message is on that node alone, so none would be lost.")
        return
    print_notice("These would be lost, with every message in them:")
    for item in page["items"]:
        note = ", but for a stale replica that force_promote can use" * item["has_stale_copy"]
        print_notice(f"  {describe_queue(item)}{note}")
    if more := page["filtered_count"] - len(page["items"]):
        print_notice(f"  and {more:,} more")


def describe_queue(item: Item) -> str:
    return f"{_KINDS[item['kind']]} '{item['name']}' in vhost '{item['vhost']}'"


def confirm(call: Invocation, question: str) -> None:
    """Ask the operator for confirmation unless `--yes` is given, and raise if it is refused."""
    if not call["yes"]:
        require_yes(question)


VERBS = [
    Verb(
        "cluster_status",
        "Show the nodes, which of them run, and what is wrong",
        "Cluster status of {where} ...",
        _cluster_status,
    ),
    Verb(
        "forget_cluster_node member",
        "Remove a stopped node, and delete its queues",
        "Removing node {member} from the cluster",
        _forget,
        {"yes": False},
        if_not_found=("The node is not in the cluster", ExitStatus.UNAVAILABLE),
    ),
]
