"""What a message run and a churn run are both given."""

from dataclasses import dataclass

from leveret.cli.perf.connections import ConnectionPool
from leveret.cli.perf.meter import Meter
from leveret.client.perf.pacer import NEVER_NS
from leveret.client.perf.topology import Topology
from leveret.client.perf.workload import Workload
from leveret.client.sockets import Address


@dataclass(frozen=True)
class RunContext:
    """The workload of a run, and the means to carry it out."""

    workload: Workload
    topology: Topology
    pool: ConnectionPool
    meter: Meter
    stall_timeout_s: float  # How long no message may move. Replies have the pool's timeout.
    admin_address: Address  # For declaring queues and counting their messages.
    producer_address: Address
    consumer_address: Address

    def stop_ns(self, start_ns: int) -> int:
        """Return when a run that starts at `start_ns` must stop."""
        workload = self.workload
        if not workload.duration:
            return NEVER_NS
        return start_ns + int((workload.warmup + workload.duration) * 1e9)
