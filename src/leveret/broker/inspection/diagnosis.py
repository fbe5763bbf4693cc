"""Explains in plain sentences why a queue is not draining, or will lose messages."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Literal

from msgspec import Struct

from leveret.broker.arguments import SPELLINGS_CHECKED, likely_spelling
from leveret.broker.definitions.vhost import vhost_of
from leveret.broker.queue.features.groups import Groups
from leveret.broker.queue.features.registry import known_arguments
from leveret.broker.queue.local.local_queue import feature_of
from leveret.broker.queue.local.parking_queue import parked_bytes, parked_bytes_max
from leveret.broker.queue.options import DROP_HEAD
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.broker.session.subscription import BaseSession, Subscription
from leveret.message.table import split_table

Severity = Literal["error", "warning", "info"]

_CONSUMERS_CHECKED = 1000
_PARKED_BYTES_WARNING = 1 << 30

SENTENCES: dict[str, tuple[Severity, str]] = {
    "stopped": (
        "error",
        "The queue has stopped delivering: {reason}. Stop the broker and run"
        " 'leveret check --repair'.",
    ),
    "home_down": (
        "error",
        "The queue's node '{node}' is down or unreachable. Publishes are refused, and the queue's"
        " messages stay on that node.",
    ),
    "disk_replaced": (
        "error",
        "The queue's messages were on an earlier disk of node '{node}'. Delete the queue, or"
        " restore that disk.",
    ),
    "no_leader": (
        "error",
        "The queue has no leader. Publishes wait, and are then refused. Only a replica that was in"
        " sync can take over: {nodes}.",
    ),
    "etcd_restored": (
        "error",
        "etcd was restored, so the replicas must be compared to elect a leader. Waiting for:"
        " {nodes}.",
    ),
    "minority": (
        "error",
        "The queue cannot confirm or deliver: it needs {needed} of its {members} replicas in sync,"
        " and can reach {in_sync}.",
    ),
    "unprotected": (
        "warning",
        "Only {in_sync} of {members} replicas are in sync. One more failure would stop the queue.",
    ),
    "catching_up": ("info", "A replica is catching up, and cannot take over yet: {nodes}."),
    "misspelt_argument": (
        "warning",
        "The argument '{argument}' does nothing. Did you mean '{likely}'?",
    ),
    "dead_letter_exchange_missing": (
        "warning",
        "The dead-letter exchange '{exchange}' does not exist.",
    ),
    "dead_letters_held": (
        "warning",
        "Dead-lettering waits for targets that are down, full or missing: {messages} held.",
    ),
    "parked": ("warning", "The queue holds {messages} that could not reach any target queue."),
    "parking_filling": (
        "error",
        "The queue holds {megabytes} MB. At its limit of {megabytes_max} MB, it drops the oldest"
        " messages.",
    ),
    "full_dropping": ("warning", "The queue is full: each new message pushes the oldest out."),
    "full_refusing": ("warning", "The queue is full: new messages are refused."),
    "no_consumer": ("warning", "The queue has {messages} ready and no consumer."),
    "prefetch_full": (
        "warning",
        "The consumers have reached their prefetch limit with {messages} unacknowledged, and have"
        " acknowledged nothing in the last few seconds.",
    ),
    "consumer_not_reading": (
        "warning",
        "A consumer has stopped reading from its connection, and no other can take more.",
    ),
    "consumer_not_acknowledging": (
        "warning",
        "Consumers that have acknowledged nothing lately hold {messages}.",
    ),
    "held_without_consumer": (
        "warning",
        "The queue has {messages} held by basic.get or by a cancelled consumer, and not"
        " acknowledged lately.",
    ),
    "groups_blocked": (
        "warning",
        "The queue has {messages} waiting behind an earlier message of the same group, which is"
        " unacknowledged or waiting for a retry.",
    ),
    "groups_busy": (
        "info",
        "Every group has a message in progress, so more consumers would not help.",
    ),
    "consumers_busy": (
        "info",
        "The consumers are taking all they can. More consumers or a higher prefetch would drain"
        " the queue faster.",
    ),
    "not_acknowledging": (
        "info",
        "The consumers hold {messages}, and have acknowledged nothing in the last few seconds.",
    ),
    "waiting_to_expire": (
        "info",
        "The queue has no consumer: its messages wait to expire, and are then dead-lettered.",
    ),
    "only_delayed": ("info", "Nothing is due yet: {messages} waiting for a delay or retry."),
}


class Finding(Struct):
    """One problem of a queue. `sentence` is English; others can use `code` and `parameters`."""

    code: str
    severity: Severity
    parameters: dict[str, str | int]
    sentence: str


def diagnose(queue: Queue, is_progressing: Callable[[Queue | BaseSession], bool]) -> list[Finding]:
    """Return what is wrong with a queue, the gravest finding first.

    `is_progressing` says whether a queue or a session has lately finished a message.
    """
    if not queue.is_local():  # Only its owner node can tell.
        return []
    if queue.down_reason is not None:
        return [finding("disk_replaced", node=queue.owner_node)]
    if queue.backlog.damage is not None:
        return [finding("stopped", reason=str(queue.backlog.damage))]
    if not (queue.arguments or queue.policy or queue.ready() or queue.unacked or queue.delayed()):
        return []
    flow = list(_flow_findings(queue, is_progressing))
    if queue.unacked and all(
        found.severity == "info" or found.code == "no_consumer" for found in flow
    ):
        holders = list(_unacked_findings(queue, is_progressing))
        flow = [
            found for found in flow if not holders or found.code != "not_acknowledging"
        ] + holders
    findings = [*_argument_findings(queue), *flow]
    return sorted(findings, key=lambda found: found.severity == "info")


def finding(code: str, **parameters: str | int) -> Finding:
    severity, sentence = SENTENCES[code]
    count = parameters.get("messages", 0)
    counted = "1 message" if count == 1 else f"{count:,} messages"
    return Finding(
        code, severity, parameters, sentence.format(**parameters | {"messages": counted})
    )


def _argument_findings(queue: Queue) -> Iterator[Finding]:
    options = queue.options
    for name in islice(split_table(queue.arguments), SPELLINGS_CHECKED + len(known_arguments())):
        if name not in known_arguments() and (likely := _likely_argument(name)):
            yield finding("misspelt_argument", argument=name, likely=likely)
    exchange = options.dead_letter_exchange
    if exchange is not None and exchange not in vhost_of(queue).exchanges:
        yield finding("dead_letter_exchange_missing", exchange=exchange)
    if queue.backend.has_stuck_outgoing():
        yield finding("dead_letters_held", messages=queue.outgoing_count())
    if _is_full(queue):
        yield finding("full_dropping" if options.overflow == DROP_HEAD else "full_refusing")


@lru_cache(maxsize=256)  # Many queues share one misspelling, and the search is slow.
def _likely_argument(name: str) -> str | None:
    return likely_spelling(name, known_arguments())


def _is_full(queue: Queue) -> bool:
    """Return whether one more message of the usual size would pass a limit."""
    length_max, bytes_max = queue.options.length_max, queue.options.bytes_max
    count, size = queue.ready() + queue.delayed(), queue.ready_bytes() + queue.delayed_bytes()
    if not count:
        return False
    is_too_long = length_max is not None and count >= length_max
    return is_too_long or (bytes_max is not None and size + size // count > bytes_max)


def _flow_findings(queue: Queue, is_progressing: Callable[[Queue], bool]) -> Iterator[Finding]:
    ready, options = queue.ready(), queue.options
    if queue.name == PARKED_QUEUE and ready:
        size, size_max = parked_bytes(queue), parked_bytes_max(queue)
        if size >= min(size_max // 4, _PARKED_BYTES_WARNING):
            megabytes, megabytes_max = round(size / 1e6), round(size_max / 1e6)
            yield finding("parking_filling", megabytes=megabytes, megabytes_max=megabytes_max)
        yield finding("parked", messages=ready)
    elif ready and queue.consumers.all:
        yield from _consumer_findings(queue, is_progressing(queue))
    elif ready and options.message_ttl_ms is not None and options.dead_letter_exchange is not None:
        yield finding("waiting_to_expire")
    elif ready and not is_progressing(queue):  # Or a client drains it with `basic.get`.
        yield finding("no_consumer", messages=ready)
    elif queue.unacked and not is_progressing(queue):
        yield finding("not_acknowledging", messages=queue.unacked)
    elif queue.delayed() and not (ready or queue.unacked or is_progressing(queue)):
        yield finding("only_delayed", messages=queue.delayed())


def _consumer_findings(queue: Queue, is_progressing: bool) -> Iterator[Finding]:
    sample = islice(queue.consumers.all, _CONSUMERS_CHECKED)
    active = [consumer for consumer in sample if consumer.active_ring is not None]
    if any(consumer.next is not None for consumer in active):
        # A consumer has credit. Unless groups block it, it waits only for its turn or the disk.
        groups = feature_of(queue, Groups)
        behind = 0 if groups is None else groups.behind()
        if behind:
            yield (
                finding("groups_busy")
                if is_progressing
                else finding("groups_blocked", messages=behind)
            )
    elif is_progressing:
        yield finding("consumers_busy")
    elif not active:  # A single active consumer has cancelled, and still has deliveries.
        yield finding("not_acknowledging", messages=queue.unacked)
    elif all(
        consumer.session.client.writable
        for consumer in active
        if isinstance(consumer, Subscription)
    ):
        yield finding("prefetch_full", messages=queue.unacked)
    else:
        yield finding("consumer_not_reading")


def _unacked_findings(
    queue: Queue, is_progressing: Callable[[Queue | BaseSession], bool]
) -> Iterator[Finding]:
    """Report unacked messages that are stuck, although no prefetch limit has been reached.

    A consumer that has a limit and has acknowledged before is left out: its task may just be long.
    """

    def is_stuck(consumer: Subscription) -> bool:
        session = consumer.session
        is_unlimited = not (consumer.prefetch or session.shared_prefetch)
        is_idle = not (is_progressing(queue) and is_progressing(session))
        return not session.counts.ack or (is_unlimited and is_idle)

    sample = list(islice(queue.consumers.all, _CONSUMERS_CHECKED))
    holding = [
        consumer for consumer in sample if isinstance(consumer, Subscription) and consumer.unacked
    ]
    if stuck := [consumer.unacked for consumer in holding if is_stuck(consumer)]:
        yield finding("consumer_not_acknowledging", messages=sum(stuck), consumers=len(stuck))
    others = queue.unacked - sum(consumer.unacked for consumer in sample)
    if others > 0 and len(sample) == len(queue.consumers.all) and not is_progressing(queue):
        yield finding("held_without_consumer", messages=others)
