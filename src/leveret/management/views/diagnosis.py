"""A queue's diagnosis, with what only the history of its counters can tell."""

from functools import partial

from leveret.broker.counts import COUNT_NAMES
from leveret.broker.inspection.diagnosis import Finding, diagnose
from leveret.broker.queue.queue import Queue
from leveret.broker.session.session import Session
from leveret.management.handling.call import Call
from leveret.management.views.copies import copy_findings

_FINISHED = [COUNT_NAMES.index(name) for name in ("ack", "deliver_no_ack", "get_no_ack")]

__all__ = ["Finding", "diagnosis_of"]


def diagnosis_of(call: Call, queue: Queue) -> list[Finding]:
    found = diagnose(queue, partial(_is_moving, call))
    if queue.is_local() and not queue.is_replicated:
        return found
    gravest_first = ("error", "warning", "info").index
    found = [*copy_findings(call, queue), *found]
    return sorted(found, key=lambda each: gravest_first(each.severity))


def _is_moving(call: Call, taker: Queue | Session) -> bool:
    counts = taker.counts.values()
    if not any(counts[index] for index in _FINISHED):
        return False
    earlier = call.sampler.messages.earlier(taker)
    return any(counts[index] != earlier[index] for index in _FINISHED)
