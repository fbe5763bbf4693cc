"""What either kind of run is given."""

from dataclasses import dataclass

from leveret.cli.address import Address
from leveret.cli.perf.connections import Link, Network
from leveret.cli.perf.meter import Meter
from leveret.client.perf.pacer import NEVER_NS
from leveret.client.perf.topology import Topology
from leveret.client.perf.workload import Workload


@dataclass(frozen=True)
class RunContext:
    workload: Workload
    topology: Topology
    network: Network
    meter: Meter
    timeout_s: float  # For messages. The network has its own, for answers.
    admin: Link  # It declares and counts.
    producer_address: Address
    consumer_address: Address

    def stop_ns(self, start_ns: int) -> int:
        workload = self.workload
        if not workload.duration:
            return NEVER_NS
        return start_ns + int((workload.warmup + workload.duration) * 1e9)
