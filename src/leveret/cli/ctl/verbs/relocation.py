"""Verbs that move classic queues to another node, and convert them to quorum queues."""

import time
from collections.abc import Callable

from leveret.cli.api import ApiError
from leveret.cli.ctl.output import Table
from leveret.cli.ctl.verb import Invocation, Item, Verb
from leveret.cli.errors import CommandError, ExitStatus
from leveret.cli.text import counted, print_notice

BULK_TIMEOUT_S = 900.0

_POLL_SECONDS_MIN = 0.05
_POLL_SECONDS_MAX = 1.0
_REPORT_SECONDS = 2.0
_COLUMNS = "?columns=vhost,name,type,node,leader,members,online,in_sync,moving_to,messages_to_copy"
_NO_QUEUE = ("Queue or node not found", ExitStatus.UNAVAILABLE)

QueueKey = tuple[str, str]  # A virtual host and a name.


def is_moving(queue: Item) -> bool:
    return bool(queue["moving_to"])


def _is_catching_up(queue: Item) -> bool:
    return bool(queue["leader"]) and queue["in_sync"] != queue["online"]


def watch(
    call: Invocation, path: str, keys: set[QueueKey], is_busy: Callable[[Item], bool]
) -> dict[QueueKey, Item]:
    """Report progress until none of those queues is busy, and return those that still exist.

    `path` is that of one queue, or of a list. With `--no-wait`, look only once.
    """
    report_at, pause = time.monotonic() + _REPORT_SECONDS, _POLL_SECONDS_MIN
    while True:
        queues = {key: queue for key, queue in _read(call, path).items() if key in keys}
        busy = list(filter(is_busy, queues.values()))
        if not busy or call["no_wait"]:
            return queues
        if time.monotonic() >= report_at and not call["quiet"]:
            report_at = time.monotonic() + _REPORT_SECONDS
            left = counted(sum(queue["messages_to_copy"] for queue in busy), "message")
            print_notice(f"Waiting for {counted(len(busy), 'queue')}, with {left} left to copy")
        time.sleep(pause)
        pause = min(pause * 1.5, _POLL_SECONDS_MAX)


def _read(call: Invocation, path: str) -> dict[QueueKey, Item]:
    try:
        answer = call.api.get(path + _COLUMNS)
    except ApiError as error:
        if error.http_status != 404:
            raise
        return {}
    queues = answer if isinstance(answer, list) else [answer]
    return {(queue["vhost"], queue["name"]): queue for queue in queues}


def problem_of_move(queue: Item | None, node: str) -> str:
    """Return why a queue that `watch` has returned is neither on a node nor on its way there."""
    if queue is None:
        return "it was deleted meanwhile"
    if node == (queue["moving_to"] or queue["node"]):
        return ""
    return f"its move was undone, and it is on node '{queue['node']}'; see 'leveretctl audit'"


def _request(call: Invocation, action: str, body: Item) -> tuple[str, dict[str, str]]:
    """Ask for a change of one queue or many. Return where to watch it, and each one's problem."""
    if "queue" in call.values:
        path = call.path("queues/{vhost}/{queue}")
        call.api.send("POST", f"{path}/{action}", body)
        return path, {call["queue"]: ""}
    path = call.path("queues/{vhost}")
    outcomes = call.api.request_json(
        "POST", f"{action}/{path}", body | {"pattern": call["pattern"]}
    )
    return path, {outcome["name"]: outcome["problem"] for outcome in outcomes}


def _move(call: Invocation) -> Table:
    body = {"node": call["member"]}
    if call.values.get("from_node"):
        body["from_node"] = call["from_node"]
    path, problems = _request(call, "relocate", body)
    begun = {(call["vhost"], name) for name, problem in problems.items() if not problem}
    queues = watch(call, path, begun, is_moving)
    for key in begun:
        problems[key[1]] = problem_of_move(queues.get(key), call["member"])
    _require_no_problem(problems, "moved")
    columns = ["name", "node", "moving_to"] if call["no_wait"] else ["name", "node"]
    return _table(queues, columns)


def _convert(call: Invocation) -> Table:
    path, problems = _request(call, "convert", {"force": call["force"]})
    begun = {(call["vhost"], name) for name, problem in problems.items() if not problem}
    queues = watch(call, path, begun, _is_catching_up)
    _require_no_problem(problems, "converted")
    return _table(queues, ["name", "type", "members", "in_sync"])


def _require_no_problem(problems: dict[str, str], participle: str) -> None:
    failed = {name: problem for name, problem in problems.items() if problem}
    for name, problem in failed.items():
        print_notice(f"Queue '{name}': {problem}")
    if failed:
        total = counted(len(problems), "queue")
        raise CommandError(f"{len(failed):,} of {total} could not be {participle}")


def _table(queues: dict[QueueKey, Item], columns: list[str]) -> Table:
    return Table(columns, [[queues[key][column] for column in columns] for key in sorted(queues)])


VERBS = [
    Verb(
        "move_queue queue member",
        "Move a classic queue to another node, with its messages and consumers",
        "Moving queue {queue} in vhost {vhost} to node {member} ...",
        _move,
        {"no_wait": False},
        if_not_found=_NO_QUEUE,
    ),
    Verb(
        "move_queues pattern member",
        "Move the classic queues whose names match a pattern",
        "Moving the queues that match {pattern} in vhost {vhost} to node {member} ...",
        _move,
        {"from_node": None, "no_wait": False},
        if_not_found=("The node is not in the cluster", ExitStatus.UNAVAILABLE),
        timeout_s=BULK_TIMEOUT_S,
    ),
    Verb(
        "convert_queue queue",
        "Turn a classic queue into a quorum queue, with its messages and consumers",
        "Converting queue {queue} in vhost {vhost} to a quorum queue ...",
        _convert,
        {"force": False, "no_wait": False},
        if_not_found=("Queue not found", ExitStatus.UNAVAILABLE),
    ),
    Verb(
        "convert_queues pattern",
        "Convert the classic queues whose names match a pattern",
        "Converting the queues that match {pattern} in vhost {vhost} to quorum queues ...",
        _convert,
        {"force": False, "no_wait": False},
        timeout_s=BULK_TIMEOUT_S,
    ),
]
