"""The metrics that describe a queue by a label: its type, its state and its findings."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from leveret.broker.inspection.findings import SENTENCES
from leveret.broker.queue.queue import Queue
from leveret.management.handling.call import Call
from leveret.management.prometheus.text import family, labels, lines
from leveret.management.views.diagnosis import diagnosis_of
from leveret.management.views.replicas import group_of, node_of, queue_state
from leveret.management.views.topology import queue_type

_Labels = tuple[str, ...]


@dataclass(frozen=True)
class LabelMetric:
    """A metric that describes a queue by its labels, such as its state.

    Each queue's series has the value 1. The total counts the queues that have the same labels.
    """

    name: str
    help: str
    families: tuple[str, ...]  # The names that select it in `/metrics/detailed`.
    label_names: _Labels
    labels_of: Callable[[Call, Queue], Iterable[_Labels]]
    all_labels: tuple[_Labels, ...] = ()  # Every possible set of values. If empty, no total.

    def series(self, call: Call, name: str, queue: Queue) -> bytes:
        found = [
            self._labels(values, vhost=queue.vhost.name, queue=queue.name)
            for values in self.labels_of(call, queue)
        ]
        return lines(name, dict.fromkeys(found, 1))

    async def total(self, call: Call, queues: list[Queue]) -> bytes:
        counts = Counter(dict.fromkeys(self.all_labels, 0))
        async for queue in call.slicer.iterate(queues):
            for values in self.labels_of(call, queue):
                counts[values] += 1
        return family(self.name, self.help, {self._labels(key): n for key, n in counts.items()})

    def _labels(self, values: _Labels, **first: str) -> str:
        return labels(**first, **dict(zip(self.label_names, values, strict=True)))


def _is_reported_here(call: Call, queue: Queue) -> bool:
    """Return whether this node exports a queue's state and findings.

    The queue's own node does. While that is down, the first node by name that is up does.
    """
    if queue.is_local() or (node := node_of(call, queue)) == call.node:
        return True
    peers = call.shared.peers
    earlier = [name for name in peers.names() if name < call.node]
    return not any(map(peers.is_up, [node, *earlier]))


def _info(call: Call, queue: Queue) -> Iterable[_Labels]:
    group = group_of(call, queue)
    if queue.is_local() or (group is not None and call.node in group.nodes):
        yield f"rabbit_{queue_type(queue)}_queue", "leader" if queue.is_local() else "follower"


def _state(call: Call, queue: Queue) -> Iterable[_Labels]:
    return [(queue_state(call, queue),)] if _is_reported_here(call, queue) else []


def _findings(call: Call, queue: Queue) -> Iterable[_Labels]:
    findings = diagnosis_of(call, queue) if _is_reported_here(call, queue) else []
    return dict.fromkeys([(finding.code, finding.severity) for finding in findings])


LABEL_METRICS = (
    LabelMetric(
        "rabbitmq_queue_info",
        "A queue's type, and this node's part in it",
        ("queue_consumer_count", "queue_metrics"),
        ("queue_type", "membership"),
        _info,
    ),
    LabelMetric(
        "leveret_queue_state",
        "Queues in that state",
        ("queue_metrics",),
        ("state",),
        _state,
        (("running",), ("minority",), ("down",), ("stopped",)),
    ),
    LabelMetric(
        "leveret_queue_finding",
        "Queues whose diagnosis has that finding",
        ("queue_metrics",),
        ("code", "severity"),
        _findings,
        tuple((code, severity) for code, (severity, _) in SENTENCES.items()),
    ),
)
