"""Verbs for replicated queues, named as in rabbitmq-queues and rabbitmq-upgrade."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from leveret.cli.api import ApiError
from leveret.cli.ctl.output import Table, Value
from leveret.cli.ctl.verb import Invocation, Item, Verb
from leveret.cli.ctl.verbs.cluster import confirm, describe_queue
from leveret.cli.ctl.verbs.relocation import BULK_TIMEOUT_S, is_moving, problem_of_move, watch
from leveret.cli.errors import CommandError, ExitStatus
from leveret.cli.text import print_notice, printable

_MEMBERS = "queues/quorum/{vhost}/{queue}/replicas"
_ON_NODE = "queues/quorum/replicas/on/{member}"
_UNREPLICATED_SHOWN = 100
_REMEDY = (
    "In a cluster, 'leveretctl drain --move-unreplicated' moves the durable ones away, and"
    " 'leveretctl convert_queue' replicates one."
)
_PATTERNS = {"vhost_pattern": "", "queue_pattern": ""}
_NO_QUEUE = ("Queue or node not found", ExitStatus.UNAVAILABLE)
_NO_NODE = ("The node is not in the cluster", ExitStatus.UNAVAILABLE)


def _add_member(call: Invocation) -> None:
    call.api.send("POST", call.path(f"{_MEMBERS}/add"), {"node": call["member"]})


def _delete_member(call: Invocation) -> None:
    call.api.send("DELETE", call.path(f"{_MEMBERS}/delete"), {"node": call["member"]})


def _grow(call: Invocation) -> Table:
    if call["streams"]:
        return _change_streams(call, call["strategy"])
    body = {name: call[name] for name in (*_PATTERNS, "strategy")}
    return _outcomes(call.api.request_json("POST", call.path(f"{_ON_NODE}/grow"), body))


def _grow_to_count(call: Invocation) -> Table:
    """Add members to each chosen queue, first on the running nodes that have the fewest."""
    if not call["count"].isdecimal() or not int(call["count"]):
        raise CommandError("the count must be a whole number above 0", ExitStatus.BAD_DATA)
    queues = call.api.get("queues?columns=vhost,name,type,members")
    load = Counter(node for queue in queues for node in queue["members"])
    usable = [
        node["name"] for node in call.get("nodes") if node["running"] and not node["being_drained"]
    ]
    outcomes = []
    small = [
        queue
        for queue in queues
        if queue["type"] == "quorum" and len(queue["members"]) < int(call["count"])
    ]
    for queue in _chosen_to_grow(call, small):
        size, problem = len(queue["members"]), ""
        free = sorted(
            (node for node in usable if node not in queue["members"]), key=lambda node: load[node]
        )
        path = call.path(f"{_MEMBERS}/add", vhost=queue["vhost"], queue=queue["name"])
        for node in free[: int(call["count"]) - size]:
            try:
                call.api.send("POST", path, {"node": node})
            except ApiError as error:
                problem = str(error)
                break
            size, load[node] = size + 1, load[node] + 1
        outcomes.append(queue | {"size": size, "problem": problem})
    return _outcomes(outcomes)


def _chosen_to_grow(call: Invocation, queues: list[Item]) -> list[Item]:
    if call["strategy"] not in ("all", "even"):
        raise CommandError("the strategy must be all or even", ExitStatus.USAGE)
    try:
        vhosts, names = (re.compile(call[option]) for option in _PATTERNS)
    except re.error as error:
        raise CommandError(f"a pattern is not valid: {error}", ExitStatus.USAGE) from None
    return [
        queue
        for queue in queues
        if call["strategy"] == "all" or len(queue["members"]) % 2 == 0
        if vhosts.search(queue["vhost"]) and names.search(queue["name"])
    ]


def _transfer_leadership(call: Invocation) -> None:
    call.api.send("POST", call.path("queues/{vhost}/{queue}/promote"), {"node": call["member"]})


def _change_streams(call: Invocation, strategy: str | None) -> Table:
    """Add a node to the streams that a strategy chooses, or with None remove it from all."""
    node, outcomes = call["member"], []
    queues = call.api.get("queues?columns=vhost,name,type,members")
    streams = [queue for queue in queues if queue["type"] == "stream"]
    if strategy is None:
        method, action, step = "DELETE", "delete", -1
        chosen = [stream for stream in streams if node in stream["members"]]
    else:
        method, action, step = "POST", "add", 1
        chosen = [each for each in _chosen_to_grow(call, streams) if node not in each["members"]]
    for stream in chosen:
        path = call.path(f"{_MEMBERS}/{action}", vhost=stream["vhost"], queue=stream["name"])
        try:
            call.api.send(method, path, {"node": node})
            outcomes.append(stream | {"size": len(stream["members"]) + step, "problem": ""})
        except ApiError as error:
            outcomes.append(stream | {"problem": str(error)})
    return _outcomes(outcomes)


def _shrink(call: Invocation) -> Table:
    if call["streams"]:
        return _change_streams(call, None)
    return _outcomes(call.api.request_json("DELETE", call.path(f"{_ON_NODE}/shrink")))


def _outcomes(outcomes: list[Item]) -> Table:
    """Tabulate the outcome for each queue, or raise if any could not be changed."""
    failed = [outcome for outcome in outcomes if outcome["problem"]]
    for outcome in failed:
        print_notice(
            f"Queue '{outcome['name']}' in vhost '{outcome['vhost']}': {outcome['problem']}"
        )
    if failed:
        raise CommandError(f"{len(failed)} of {len(outcomes)} queues could not be changed")
    rows: list[list[object]] = [
        [outcome["vhost"], outcome["name"], outcome["size"], "ok"] for outcome in outcomes
    ]
    return Table(["vhost", "name", "size", "result"], rows)


def _quorum_status(call: Invocation) -> Table:
    queue = call.get("queues/{vhost}/{queue}")

    def role(node: str) -> str:
        if node not in queue["online"]:
            return "down"
        if node not in queue["in_sync"]:
            return "catching_up" if queue["leader"] else "stale"
        return "leader" if node == queue["leader"] else "follower"

    return Table(["node", "state"], [[node, role(node)] for node in queue["members"]])


def _rebalance(call: Invocation) -> Table:
    query = {name: call[name] for name in _PATTERNS} | {"type": call["type"] or "all"}
    call.api.send("POST", f"rebalance/queues?{urlencode(query)}")
    queues = call.api.get("queues?columns=leader,members")
    leader_counts = Counter(
        queue["leader"] for queue in queues if queue["leader"] and len(queue["members"]) > 1
    )
    return Table(
        ["node", "leads"], [[node, count] for node, count in sorted(leader_counts.items())]
    )


def _node_path(call: Invocation, action: str) -> str:
    node = call["member"] or call.get("overview?scope=node")["node"]
    return call.path(f"nodes/{{member}}/{action}", member=node)


def _drain(call: Invocation) -> Value | None:
    path, alone = _node_path(call, "drain"), []
    query = "?move_unreplicated=true" if call["move_unreplicated"] else ""
    staying = call.api.request_json("POST", path + query)
    if query:
        staying = _after_moves(call, staying)
    for kept in staying:
        if kept.get("is_replicated", True):  # An earlier release lists no other kind.
            print_notice(f"Warning: no other node can take {describe_queue(kept)}")
        else:
            alone.append(kept)
    lines = _list_unreplicated(list(map(describe_queue, alone)), len(alone))
    text = "\n  ".join(lines) + ("" if query else f"\n{_REMEDY}")
    return Value(text, {"unreplicated_queues": alone}) if alone else None


def _after_moves(call: Invocation, kept: list[Item]) -> list[Item]:
    """Wait for the moves that a drain has begun. Return the queues that stay, and say why."""
    moving = {(item["vhost"], item["name"]): item for item in kept if item["moving_to"]}
    queues = watch(call, "queues", set(moving), is_moving) if moving else {}
    for key, item in moving.items():
        item["problem"] = problem_of_move(queues[key], item["moving_to"]) if key in queues else ""
    for item in [item for item in kept if item["problem"]][:_UNREPLICATED_SHOWN]:
        subject = f"{describe_queue(item)}: " if item["moving_to"] else ""
        print_notice(f"Warning: {subject}{item['problem']}")
    return [item for item in kept if item["problem"] or not item["moving_to"]]


def _list_unreplicated(names: list[str], count: int) -> list[str]:
    """Return a heading and the first names, or nothing if there are none."""
    shown = list(map(printable, names[:_UNREPLICATED_SHOWN]))
    if count > len(shown):
        shown.append(f"and {count - len(shown):,} more")
    return ["Not replicated, so these will go down with the node:", *shown] if count else []


def _revive(call: Invocation) -> None:
    call.api.send("POST", _node_path(call, "revive"))


def check_critical(call: Invocation, check: str, success: str) -> Value:
    """Run a check before a restart. Name the unreplicated queues whether it passes or not."""

    def unreplicated(answer: Mapping[str, Any]) -> list[str]:
        names = [queue["readable_name"] for queue in answer.get("unreplicated_queues", ())]
        return _list_unreplicated(names, answer.get("unreplicated_queue_count", 0))

    try:
        answer = call.get(f"health/checks/{check}")
    except ApiError as error:
        if not (lines := unreplicated(error.body)):
            raise
        raise ApiError(f"{error}. {lines[0]} {', '.join(lines[1:])}", error.http_status) from None
    lines = unreplicated(answer)
    text = "\n".join([success, "\n  ".join(lines), _REMEDY]) if lines else success
    queues = answer.get("unreplicated_queues", [])
    return Value(text, {"message": success, "unreplicated_queues": queues})


def _check_quorum(call: Invocation) -> Value:
    return check_critical(
        call, "node-is-quorum-critical", "No quorum queue would stop with this node"
    )


def _check_mirrors(call: Invocation) -> Value:
    return check_critical(
        call, "node-is-mirror-sync-critical", "No mirrored queue would stop with this node"
    )


def _force_promote(call: Invocation) -> None:
    node = call["member"]
    path = call.path("exchanges/{vhost}/{queue}" if call["exchange"] else "queues/{vhost}/{queue}")
    if node in call.api.get(path).get("in_sync", ()):
        print_notice(
            f"Node '{node}' was in sync, so it has every confirmed message unless it lost its disk."
        )
        print_notice("Until the others catch up, new messages are confirmed from its disk alone.")
    else:
        print_notice(
            f"The replica on node '{node}' may be stale or empty. What it lacks is lost for good,"
        )
        print_notice("even if the other nodes return, and what was acknowledged since comes back.")
    confirm(call, f"Make '{node}' the leader of '{call['queue']}'?")
    call.api.send("POST", f"{path}/promote", {"node": node, "force": True})


VERBS = [
    Verb(
        "quorum_status queue",
        "Show the replicas of a queue",
        "Status of queue {queue} in vhost {vhost} ...",
        _quorum_status,
        if_not_found=("Queue not found", ExitStatus.UNAVAILABLE),
    ),
    Verb(
        "add_member queue member",
        "Give a quorum queue a replica on a node",
        "Adding a replica of queue {queue} in vhost {vhost} on node {member} ...",
        _add_member,
        if_not_found=_NO_QUEUE,
    ),
    Verb(
        "delete_member queue member",
        "Remove a quorum queue's replica on a node",
        "Deleting the replica of queue {queue} in vhost {vhost} on node {member} ...",
        _delete_member,
        if_not_found=_NO_QUEUE,
    ),
    Verb(
        "grow member strategy",
        "Add a node to 'all' quorum queues, or those of 'even' size",
        "Growing {strategy} quorum queues on {member} ...",
        _grow,
        {**_PATTERNS, "streams": False},
        if_not_found=_NO_NODE,
    ),
    Verb(
        "grow_to_count count strategy",
        "Add members to 'all' quorum queues, or those of 'even' size, up to a count",
        "Growing {strategy} quorum queues on {count} nodes ...",
        _grow_to_count,
        _PATTERNS,
    ),
    Verb(
        "transfer_leadership queue member",
        "Make an in-sync member a queue's leader",
        "Transferring leadership of queue {queue} in vhost {vhost} to node {member} ...",
        _transfer_leadership,
        if_not_found=_NO_QUEUE,
    ),
    Verb(
        "shrink member",
        "Remove a node from all quorum queues",
        "Shrinking quorum queues on {member} ...",
        _shrink,
        {"streams": False},
        if_not_found=_NO_NODE,
    ),
    Verb(
        "rebalance [type]",
        "Even out the leaders of 'all', 'quorum', 'classic' or 'stream' queues",
        "Re-balancing leaders ...",
        _rebalance,
        _PATTERNS,
    ),
    Verb(
        "post_upgrade",
        "Even out the leaders of all queues",
        "Re-balancing leaders ...",
        lambda call: call.api.send("POST", "rebalance/queues"),
    ),
    Verb(
        "drain [member]",
        "Hand a node's queues over to others",
        "Draining ...",
        _drain,
        {"move_unreplicated": False, "no_wait": False},
        if_not_found=_NO_NODE,
        timeout_s=BULK_TIMEOUT_S,
    ),
    Verb(
        "revive [member]",
        "Let a drained node lead again",
        "Reviving ...",
        _revive,
        if_not_found=_NO_NODE,
    ),
    Verb(
        "check_if_node_is_quorum_critical",
        "Fail if a quorum queue needs this node",
        "Checking if {where} is critical for any quorum queue ...",
        _check_quorum,
    ),
    Verb(
        "check_if_node_is_mirror_sync_critical",
        "Fail if a mirrored queue needs this node",
        "Checking if {where} is critical for any mirrored queue ...",
        _check_mirrors,
    ),
    Verb(
        "force_promote queue member",
        "Let a node lead a queue that is down, and accept the loss",
        "Forcing node {member} to lead {queue} in vhost {vhost} ...",
        _force_promote,
        {"yes": False, "exchange": False},
        if_not_found=_NO_QUEUE,
    ),
]
