"""Shares what each node uses of the rates and the stored bytes that are limited cluster-wide.

Nobody waits for a report. A node that gets none applies the limits to its own use alone, and a node
of release 0.1 ignores these topics.
"""

from leveret.broker.broker import Broker
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.runtime.scheduler import Timer

_RATES_TOPIC = "census.rates"
_STORED_TOPIC = "census.stored_bytes"
_REPORT_MS = 50


class QuotaUsage:
    """Broadcasts this node's use, and adds the peers' to the buckets and the virtual hosts."""

    def __init__(self, broker: Broker, members: Members) -> None:
        self._broker = broker
        self._members = members
        self._buckets = broker.shared_buckets
        self._timer = Timer(broker.scheduler, self._report_rates)
        self._reported_sizes: dict[str, int] = {}
        self._sizes_by_peer: dict[str, dict[str, int]] = {}
        self._buckets.request_report = self._request_report
        broker.quotas.on_measured.append(self._report_sizes)
        members.handle(_RATES_TOPIC, dict[str, int], self._on_rates)
        members.handle(_STORED_TOPIC, dict[str, int], self._on_sizes)
        members.on_up.append(self._send_sizes)
        members.on_down.append(self._forget_sizes)

    def _request_report(self) -> None:
        self._timer.set(self._broker.scheduler.now_ms + _REPORT_MS)

    def _report_rates(self) -> None:
        used, self._buckets.unreported = self._buckets.unreported, {}
        self._members.broadcast(_RATES_TOPIC, used)

    def _on_rates(self, peer: Peer, used: dict[str, int]) -> None:
        for key, amount in used.items():
            bucket = self._buckets.by_key.get(key)
            if bucket is not None:
                bucket.add_for_peer(peer.name, amount, self._broker.scheduler.now_ms)

    def _report_sizes(self) -> None:
        self._apply_sizes()  # A peer may have heard of a new limit first.
        sizes = {vhost.name: vhost.stored_bytes.local for vhost in self._broker.quotas.measured}
        if sizes != self._reported_sizes:
            self._reported_sizes = sizes
            self._members.broadcast(_STORED_TOPIC, sizes)

    def _send_sizes(self, peer: Peer) -> None:
        if self._broker.quotas.measured:
            self._members.send(peer.name, _STORED_TOPIC, self._reported_sizes)

    def _on_sizes(self, peer: Peer, sizes: dict[str, int]) -> None:
        self._sizes_by_peer[peer.name] = sizes
        self._apply_sizes()

    def _forget_sizes(self, peer: Peer) -> None:
        """Stop counting a lost node's queues. New leaders count those that are replicated."""
        self._sizes_by_peer.pop(peer.name, None)
        self._apply_sizes()

    def _apply_sizes(self) -> None:
        for vhost in self._broker.quotas.measured:
            vhost.stored_bytes.by_peer = {
                node: sizes.get(vhost.name, 0) for node, sizes in self._sizes_by_peer.items()
            }
