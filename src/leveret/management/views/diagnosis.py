"""Diagnoses a queue from its state, its replicas and the history of its counters."""

from functools import partial

from leveret.broker.counts import COUNT_NAMES
from leveret.broker.inspection.diagnosis import Finding, diagnose
from leveret.broker.queue.queue import Queue
from leveret.broker.session.session import Session
from leveret.management.handling.call import Call
from leveret.management.views.replicas import replica_findings

_FINISHED = [COUNT_NAMES.index(name) for name in ("ack", "deliver_no_ack", "get_no_ack")]


def diagnosis_of(call: Call, queue: Queue) -> list[Finding]:
    findings = diagnose(queue, partial(_is_making_progress, call))
    if queue.is_local() and not queue.is_replicated:
        return findings
    by_severity = ("error", "warning", "info").index
    findings = [*replica_findings(call, queue), *findings]
    return sorted(findings, key=lambda finding: by_severity(finding.severity))


def _is_making_progress(call: Call, source: Queue | Session) -> bool:
    """Whether a queue or a session has finished with any message in the last few seconds."""
    counts = source.counts.values()
    if not any(counts[index] for index in _FINISHED):
        return False
    earlier = call.sampler.messages.earlier(source)
    return any(counts[index] != earlier[index] for index in _FINISHED)
