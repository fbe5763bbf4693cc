"""Sets up a run, with its signals and its first connection, and cleans up after it."""

import resource
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from leveret.cli.perf.churn import ChurnRun
from leveret.cli.perf.connections import ConnectionPool
from leveret.cli.perf.context import RunContext
from leveret.cli.perf.messages import MessageRun
from leveret.cli.perf.meter import Meter
from leveret.cli.perf.summary import Summary
from leveret.cli.text import print_notice, printable
from leveret.client.errors import ClientError
from leveret.client.perf.topology import Request, Topology, delete_queue
from leveret.client.perf.workload import Workload
from leveret.client.sockets import Address
from leveret.message.table import MalformedError, decode_table

_REPLY_TIMEOUT_S_MIN = 10.0


def run(
    workload: Workload,
    meter: Meter,
    *,
    admin_address: Address,
    producer_address: Address,
    consumer_address: Address,
    prefix: str,
    timeout_s: float,
) -> Summary:
    """Run a workload, and remove what it declared however it ends."""
    topology = Topology(workload, prefix)
    _tune_process()
    pool = ConnectionPool(max(timeout_s, _REPLY_TIMEOUT_S_MIN))
    with closing(pool), _counting_signals(pool):
        admin = pool.connect(admin_address, topology.name)
        broker = describe_broker(admin.protocol.server_properties)
        meter.show(printable(f"{broker} at {admin.address}, with names like {topology.name}"))
        context = RunContext(
            workload=workload,
            topology=topology,
            pool=pool,
            meter=meter,
            stall_timeout_s=timeout_s + workload.delay_s(),
            admin=admin,
            producer_address=producer_address,
            consumer_address=consumer_address,
        )
        churn = ChurnRun(context)
        try:
            summary = churn.run() if workload.churn else MessageRun(context).run()
        finally:
            leftovers = map(delete_queue, churn.leftovers)
            _clean_up(context, leftovers if workload.churn else topology.tear_down())
    summary.broker = printable(broker)
    summary.ok = not summary.error and not summary.failed_checks()
    return summary


@contextmanager
def _counting_signals(pool: ConnectionPool) -> Iterator[None]:
    """Count signals in `pool.interruptions` instead of letting them end the process."""

    def interrupt(*_: object) -> None:
        pool.interruptions += 1

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores this signal.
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
    with suppress(OSError):  # Linux would wake timers 50 µs late, which counts as latency.
        Path("/proc/self/timerslack_ns").write_text("1000")
    bytes(1 << 23)  # Once it has freed so large a block, glibc stops mapping memory per read.


def describe_broker(server_properties: bytes) -> str:
    """Return the broker's product name and version."""
    properties: dict[str, object] = {}
    with suppress(MalformedError):
        properties = decode_table(server_properties)
    # Leveret's `version` is that of the RabbitMQ release that it is compatible with.
    version = properties.get("product_version") or properties.get("version", "")
    return f"{properties.get('product', 'A broker')} {version}".strip()


def _clean_up(context: RunContext, deletions: Iterable[Request]) -> None:
    pool, admin, name = context.pool, context.admin, context.topology.name
    pool.remove_all(keep=None if admin.expected_replies else admin)
    try:
        if not admin.is_connected:
            admin = pool.connect(admin.address, name)
        pool.send_all(admin, deletions)
    except ClientError as error:
        print_notice(f"Anything named {name}* could not be removed: {error}")
    else:
        with suppress(ClientError):
            pool.close_connections([admin])
