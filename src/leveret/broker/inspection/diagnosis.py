"""Explains in plain sentences why a queue is not draining, or will lose messages."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

from leveret.broker.arguments import SPELLINGS_CHECKED, likely_spelling
from leveret.broker.inspection.dead_letter_findings import dead_letter_finding
from leveret.broker.inspection.findings import Finding, finding
from leveret.broker.inspection.hung_consumers import (
    holds_only_scheduled_tasks,
    hung_consumers,
    is_within_usual_wait,
    wait_ms,
)
from leveret.broker.inspection.throttle_findings import is_held_back, throttle_findings
from leveret.broker.queue.features.filtering import Filtering
from leveret.broker.queue.features.groups import Groups
from leveret.broker.queue.features.registry import known_arguments
from leveret.broker.queue.local.local_queue import feature_of, local_queue
from leveret.broker.queue.local.parking_queue import parked_bytes, parked_bytes_max
from leveret.broker.queue.loops import Loop
from leveret.broker.queue.options import DROP_HEAD
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.broker.session.origin import origin_of
from leveret.broker.session.subscription import BaseSession, Subscription
from leveret.message.table import split_table

_CONSUMERS_CHECKED = 1000
_HUNG_CONSUMERS_NAMED = 5
_PARKED_BYTES_WARNING = 1 << 30
# These would mislead beside a finding that names their cause.
_SYMPTOMS = ("consumers_busy", "not_acknowledging", "prefetch_full", "no_link_credit")
_EXPLAINED_BY_THROTTLE = ("no_consumer", "groups_busy", "groups_blocked", "consumers_busy")


def diagnose(queue: Queue, is_progressing: Callable[[Queue | BaseSession], bool]) -> list[Finding]:
    """Return what is wrong with a queue, the gravest finding first.

    `is_progressing` says whether a queue or a session has lately finished a message.
    """
    if not queue.is_local():  # Only its owner node can tell.
        return []
    if queue.down_reason is not None:
        return [finding("disk_replaced", node=queue.owner_node)]
    if queue.damage() is not None:
        return [finding("stopped", reason=str(queue.damage()))]
    return [*throttle_findings(queue), *_findings_of_served(queue, is_progressing)]


def _findings_of_served(
    queue: Queue, is_progressing: Callable[[Queue | BaseSession], bool]
) -> list[Finding]:
    if queue.stream is not None:  # It keeps its messages, and each reader goes at its own pace.
        return list(_argument_findings(queue))
    if not (queue.arguments or queue.policy or queue.ready() or queue.unacked or queue.delayed()):
        return []
    flow = list(_flow_findings(queue, is_progressing))
    if is_held_back(queue):
        flow = [found for found in flow if found.code not in _EXPLAINED_BY_THROTTLE]
    causes = [*_hung_findings(queue), *_loop_findings(queue)]
    is_explained = any(found.severity != "info" and found.code != "no_consumer" for found in flow)
    holders = []
    if queue.unacked and not causes and not is_explained:
        holders = list(_unacked_findings(queue, is_progressing))
    if causes or holders:
        flow = [found for found in flow if found.code not in _SYMPTOMS]
    findings = [*causes, *_argument_findings(queue), *flow, *holders]
    return sorted(findings, key=lambda found: found.severity == "info")


def _argument_findings(queue: Queue) -> Iterator[Finding]:
    options = queue.options
    for name in islice(split_table(queue.arguments), SPELLINGS_CHECKED + len(known_arguments())):
        if name not in known_arguments() and (likely := _likely_argument(name)):
            yield finding("misspelt_argument", argument=name, likely=likely)
    if dead_end := dead_letter_finding(queue):
        yield dead_end
    if queue.backend.has_stuck_outgoing():
        yield finding("dead_letters_held", messages=queue.outgoing_count())
    if queue.stream is None and _is_full(queue):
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


def _loop_findings(queue: Queue) -> Iterator[Finding]:
    local, now_ms = local_queue(queue), queue.scheduler.now_ms
    if local is None or local.loops is None:
        return
    loops: dict[str, Loop | None] = {
        "message_loops": None if local.is_empty() else local.loops.requeued(now_ms),
        "dead_letter_loops": local.loops.dead_lettered(now_ms),
    }
    for code, loop in loops.items():
        if loop is not None:
            yield finding(
                code, message=loop.label or "", routing_key=loop.routing_key, times=loop.rounds
            )


def _sample_of(queue: Queue) -> list[Subscription]:
    sample = islice(queue.consumers.all, _CONSUMERS_CHECKED)
    return [consumer for consumer in sample if isinstance(consumer, Subscription)]


def _hung_findings(queue: Queue) -> Iterator[Finding]:
    suspects = hung_consumers(_sample_of(queue)) if queue.unacked else []
    hung = (consumer for consumer in suspects if not holds_only_scheduled_tasks(consumer))
    unnamed = []
    for consumer in islice(hung, _HUNG_CONSUMERS_NAMED):
        if origin := origin_of(consumer):
            yield finding(
                "consumer_hung",
                consumer_tag=origin.consumer_tag,
                client=origin.client,
                host=origin.host,
                connection=origin.connection,
                node=origin.node,
                messages=consumer.unacked,
                seconds=wait_ms(consumer) // 1000,
            )
        else:
            unnamed.append(consumer.unacked)
    if unnamed:
        yield finding("consumer_not_acknowledging", messages=sum(unnamed), consumers=len(unnamed))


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
    active = [consumer for consumer in _sample_of(queue) if consumer.active_ring is not None]
    if filtering := feature_of(queue, Filtering):
        others = [consumer for consumer in active if not filtering.is_waiting(consumer)]
        if active and not others:
            yield finding("unmatched", messages=queue.ready())
            return
        active = others
    is_progressing = is_progressing or any(map(is_within_usual_wait, active))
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
    elif all(consumer.has_link_credit and consumer.link_credit <= 0 for consumer in active):
        yield finding("no_link_credit", messages=queue.unacked)
    elif all(consumer.session.client.writable for consumer in active):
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
        if session.counts.ack and (
            not (is_unlimited and is_idle) or is_within_usual_wait(consumer)
        ):
            return False
        return not holds_only_scheduled_tasks(consumer)

    sample = _sample_of(queue)
    holding = [consumer for consumer in sample if consumer.unacked]
    if stuck := [consumer.unacked for consumer in holding if is_stuck(consumer)]:
        yield finding("consumer_not_acknowledging", messages=sum(stuck), consumers=len(stuck))
    others = queue.unacked - sum(consumer.unacked for consumer in sample)
    if others > 0 and len(sample) == len(queue.consumers.all) and not is_progressing(queue):
        yield finding("held_without_consumer", messages=others)
