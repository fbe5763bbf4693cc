"""Verbs that tell whether a node has started, and that wait for it, its peers or its replicas."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from leveret.cli.api import ApiError
from leveret.cli.ctl.output import Value, message, paragraphs
from leveret.cli.ctl.verb import Invocation, Verb
from leveret.cli.ctl.verbs.checks import failure_of
from leveret.cli.ctl.verbs.node import node_name
from leveret.cli.ctl.verbs.replicas import check_critical
from leveret.cli.errors import CommandError, ExitStatus
from leveret.storage.layout import LOCK

_POLL_S_MIN, _POLL_S_MAX = 0.05, 1.0
_STARTING = "it does not listen for AMQP yet"


def _wait(call: Invocation, obstacle: Callable[[], str | None], status: ExitStatus) -> None:
    """Poll until `obstacle` gives None. If the time is up first, raise what it gave last."""
    began = time.monotonic()
    while (problem := obstacle()) is not None:
        waited_s = time.monotonic() - began
        if waited_s >= call["timeout"]:
            raise CommandError(f"gave up waiting: {problem}", status, data={})
        time.sleep(min(_POLL_S_MIN + waited_s / 20, _POLL_S_MAX, call["timeout"] - waited_s))


def _has_started(call: Invocation) -> bool:
    """Return whether the broker listens for AMQP, which is a moment after its API answers."""
    return any(
        failure_of(call, f"protocol-listener/{protocol}") is None for protocol in ("amqp", "amqps")
    )


def _await_startup(call: Invocation) -> None:
    def obstacle() -> str | None:
        try:
            return None if _has_started(call) else _STARTING
        except ApiError:
            raise
        except CommandError as error:
            return str(error)

    _wait(call, obstacle, ExitStatus.TIMED_OUT)


def _running_state(call: Invocation) -> tuple[bool, str]:
    """Return whether the node runs, and a sentence. A drained node does, and a paused one not."""
    subject = f"Leveret on node {node_name(call)}"
    if not _has_started(call):
        return False, f"{subject} has not fully booted yet (check with is_booting)"
    if failure := failure_of(call, "is-in-service"):
        conditions = call.api.get("health/conditions?scope=node&severity=error")
        if any(condition["name"] == "node_paused" for condition in conditions):
            return False, f"{subject} is not running: {failure['reason']}"
    return True, f"{subject} is fully booted and running"


def _check_running(call: Invocation) -> Value:
    is_running, sentence = _running_state(call)
    if not is_running:
        raise CommandError(sentence, data={})
    return message(sentence)


def _is_running(call: Invocation) -> Value:
    return _yes_or_no(*_running_state(call))


def _is_booting(call: Invocation) -> Value:
    try:
        is_booting, subject = not _has_started(call), f"Leveret on node {node_name(call)}"
    except CommandError as error:
        # A broker opens its control socket only once it has recovered its data.
        folder = call.api.data_dir
        if error.status != ExitStatus.UNAVAILABLE or not folder or not _is_locked(folder / LOCK):
            raise
        is_booting, subject = True, f"Leveret in {folder}"
    state = "is booting" if is_booting else "is fully booted (check with is_running)"
    return _yes_or_no(is_booting, f"{subject} {state}")


def _is_locked(path: Path) -> bool:
    """Look a lock up in Linux's list. To try it would make a broker that starts just then fail."""
    with suppress(OSError):
        path.open("rb").close()  # Or this user could not reach a running broker either.
        locks = Path("/proc/locks").read_text().splitlines()
        return any("FLOCK" in line and f":{path.stat().st_ino} " in line for line in locks)
    return False


def _yes_or_no(result: bool, sentence: str) -> Value:
    return paragraphs([[sentence]], {"result": result, "message": sentence})


def _await_online_nodes(call: Invocation) -> None:
    wanted = call.positive("count", ExitStatus.BAD_DATA)

    def obstacle() -> str | None:
        online = sum(node["running"] for node in call.api.get("nodes?columns=running"))
        return None if online >= wanted else f"only {online} of {wanted} nodes are online"

    _wait(call, obstacle, ExitStatus.SOFTWARE)


def _await_spare_replicas(check: str, kind: str, call: Invocation) -> Value:
    def obstacle() -> str | None:
        failure = failure_of(call, check)
        return None if failure is None else str(failure["reason"])

    _wait(call, obstacle, ExitStatus.UNAVAILABLE)
    return check_critical(call, check, f"No {kind} queue would stop with this node")


VERBS = [
    Verb(
        "check_running",
        "Fail unless this node has started, and is not paused",
        "Checking if {where} is running ...",
        _check_running,
    ),
    Verb(
        "is_running",
        "Say whether this node has started, and is not paused",
        "Asking {where} for its status ...",
        _is_running,
    ),
    Verb(
        "is_booting",
        "Say whether this node is still starting",
        "Asking {where} for its boot status ...",
        _is_booting,
    ),
    Verb(
        "await_startup", "Wait until the broker accepts clients", "", _await_startup, timeout_s=300
    ),
    Verb(
        "wait [pid_file]",
        "Wait until the broker accepts clients; ignore the pid",
        "",
        _await_startup,
        {"pid": None},
        timeout_s=10,
    ),
    Verb(
        "await_online_nodes count",
        "Wait until that many nodes are running",
        "Will wait for at least {count} nodes to be online. Timeout: {timeout} seconds.",
        _await_online_nodes,
        timeout_s=300,
    ),
    Verb(
        "await_online_quorum_plus_one",
        "Wait until no quorum queue needs this node",
        "Will wait for a quorum + 1 of nodes to be online for all quorum queues. Timeout:"
        " {timeout} seconds.",
        partial(_await_spare_replicas, "node-is-quorum-critical", "quorum"),
        timeout_s=120,
    ),
    Verb(
        "await_online_synchronized_mirror",
        "Wait until no mirrored queue needs this node",
        "Will wait for a mirror in sync for all mirrored queues. Timeout: {timeout} seconds.",
        partial(_await_spare_replicas, "node-is-mirror-sync-critical", "mirrored"),
        timeout_s=120,
    ),
]
