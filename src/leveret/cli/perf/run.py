"""Around a run: the signals, the first connection, and removing what was declared."""

import resource
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from leveret.cli.address import Address
from leveret.cli.errors import CommandError
from leveret.cli.perf.churn import ChurnRun
from leveret.cli.perf.connections import Network
from leveret.cli.perf.context import RunContext
from leveret.cli.perf.messages import MessageRun
from leveret.cli.perf.meter import Meter
from leveret.cli.perf.summary import Summary
from leveret.cli.text import print_notice, printable
from leveret.client.perf.topology import Request, Topology, delete_queue
from leveret.client.perf.workload import Workload
from leveret.message.table import MalformedError, decode_table

_ANSWER_S_MIN = 10.0


def run(
    workload: Workload, addresses: list[Address], prefix: str, timeout_s: float, meter: Meter
) -> Summary:
    """The addresses are for declaring, producing and consuming."""
    topology = Topology(workload, prefix)
    _tune_process()
    with closing(Network(max(timeout_s, _ANSWER_S_MIN))) as network, _counting_signals(network):
        admin = network.connect(addresses[0], topology.name)
        broker = describe_broker(admin.client.server_properties)
        meter.show(printable(f"{broker} at {admin.address}, with names like {topology.name}"))
        silence_s = timeout_s + workload.delay_s()
        stage = RunContext(workload, topology, network, meter, silence_s, admin, *addresses[1:])
        churn = ChurnRun(stage)
        try:
            summary = churn.run() if workload.churn else MessageRun(stage).run()
        finally:
            leftovers = map(delete_queue, churn.leftovers)
            _clean_up(stage, leftovers if workload.churn else topology.tear_down())
    summary.broker = printable(broker)
    summary.ok = not summary.error and not summary.failed_checks()
    return summary


@contextmanager
def _counting_signals(network: Network) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        network.interruptions += 1

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _tune_process() -> None:
    with suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    with suppress(OSError):  # Linux would wake it 50 µs late, which would count as latency.
        Path("/proc/self/timerslack_ns").write_text("1000")
    bytes(1 << 23)  # Having freed so large a block, glibc stops mapping memory for each read.


def describe_broker(server_properties: bytes) -> str:
    properties: dict[str, object] = {}
    with suppress(MalformedError):
        properties = decode_table(server_properties)
    # Leveret's `version` is that of the RabbitMQ which it stands in for.
    version = properties.get("product_version") or properties.get("version", "")
    return f"{properties.get('product', 'A broker')} {version}".strip()


def _clean_up(stage: RunContext, deletions: Iterable[Request]) -> None:
    network, admin = stage.network, stage.admin
    for link in list(network.links.values()):
        if link is not admin or link.awaited:
            network.drop(link)
    try:
        if not network.is_open(admin):
            admin = network.connect(admin.address, stage.topology.name)
        network.carry_out(admin, deletions)
    except CommandError as error:
        print_notice(f"Anything named {stage.topology.name}* could not be removed: {error}")
    else:
        with suppress(CommandError):
            network.hang_up([admin])
