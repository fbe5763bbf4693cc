"""The options of `leveret perf`. The code that runs it is imported only when it is called."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

from leveret.cli.errors import CommandError
from leveret.cli.options import ca_file_option
from leveret.cli.pipes.commands import table_field
from leveret.cli.settings import default_amqp_url
from leveret.cli.text import print_notice
from leveret.client.perf.workload import EXCHANGE_TYPES, PROTOCOLS, Workload, WorkloadError

FAILED_CHECK_STATUS = 3  # 1 is for an error and 2 for wrong usage.

_PREFIX_BYTES_MAX = 200


def _integer_option(
    *names: str, least: int, most: int, help: str, **more: Any
) -> Callable[..., Any]:
    """Declare an integer option whose default is that of the `Workload` field with its name."""
    default = getattr(Workload, names[0].removeprefix("--").replace("-", "_"))
    shown = f"  [default: {default}]" if default else ""
    return click.option(
        *names,
        type=_number_between(int, least, most),
        default=default,
        metavar="N",
        help=help + shown,
        **more,
    )


def _number_between(kind: type[float], least: float, most: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            number = kind(text)
        except ValueError:
            number = math.nan
        if not least <= number <= most:
            what = "a whole number" if kind is int else "a number"
            raise ValueError(f"it must be {what} from {least:,} to {most:,}")
        return number

    return convert


def _parse_ack(text: str) -> str | float:
    if text in ("auto", "shuffled"):
        return text
    try:
        return _number_between(int, 0, 65535)("1" if text == "each" else text) or "auto"
    except ValueError:
        raise ValueError("write auto, each, shuffled, or a number up to 65,535") from None


def _parse_prefix(text: str) -> str:
    if len(text.encode()) > _PREFIX_BYTES_MAX:
        raise ValueError(f"it has more than {_PREFIX_BYTES_MAX} bytes")
    return text


@click.command(context_settings={"allow_extra_args": True})
@click.argument("url", default=default_amqp_url)
@click.option(
    "--protocol",
    type=click.Choice(PROTOCOLS),
    default=Workload.protocol,
    metavar="NAME",
    help=f"{', '.join(PROTOCOLS)}.  [default: by the URL]",
)
@_integer_option("--producers", least=1, most=10_000, help="Connections that publish.")
@_integer_option("--consumers", least=0, most=10_000, help="Connections that consume.")
@_integer_option("--channels", least=1, most=65535, help="On each of those connections.")
@_integer_option("--queues", least=1, most=1_000_000, help="Shared out among the channels.")
@_integer_option("--size", least=16, most=512 << 20, help="Bytes in a body.")
@click.option(
    "--duration",
    type=_number_between(float, 0, 10**8),
    metavar="SECONDS",
    help="0 is until Ctrl-C.  [default: 10, without --count]",
)
@_integer_option("--count", least=0, most=10**12, help="Stop after this many messages in all.")
@click.option(
    "--warmup",
    type=_number_between(float, 0, 10**8),
    default=0,
    metavar="SECONDS",
    help="Run this long before measuring.",
)
@click.option(
    "--rate",
    type=_number_between(float, 0, 10**9),
    default=0,
    metavar="N",
    help="Messages a second in all.  [default: as many as it can]",
)
@_integer_option(
    "--in-flight",
    least=0,
    most=10_000_000,
    help="Published and not yet received.  [default: 10000, or 20 MB]",
)
@click.option("--backlog", is_flag=True, help="Publish the whole --count, and only then consume.")
@click.option("--replay", is_flag=True, help="As --backlog, but measure only the consuming.")
@_integer_option("--batch", least=1, most=65535, help="Messages in a frame of the stream protocol.")
@_integer_option(
    "--behind", least=0, most=10**12, help="Old messages that one more stream reader keeps reading."
)
@click.option("--persistent", is_flag=True, help="Mark the messages persistent.")
@click.option("--mandatory", is_flag=True, help="Have unroutable messages returned.")
@_integer_option(
    "--confirm",
    "--confirms",
    least=0,
    most=1_000_000,
    help="Use confirms, with N awaited on a channel: 1000, if N is left out.",
    is_flag=False,
    flag_value="1000",
)
@_integer_option("--tx", least=0, most=1_000_000, help="Publish in transactions of this many.")
@click.option(
    "--ack",
    "--acks",
    type=_parse_ack,
    default="auto",
    metavar="HOW",
    help="auto, each, a number for every Nth, or shuffled.  [default: auto]",
)
@_integer_option("--prefetch", least=0, most=65535, help="Of each consumer. 0 is no limit.")
@click.option("--get", is_flag=True, help="Poll with basic.get.")
@click.option(
    "--exchange-type",
    "--exchange",
    type=click.Choice(EXCHANGE_TYPES),
    default="default",
    metavar="TYPE",
    help=f"{', '.join(EXCHANGE_TYPES)}.",
)
@_integer_option("--keys", least=1, most=10**8, help="Routing keys, taken in turn.")
@_integer_option(
    "--idle-queues", least=0, most=1_000_000, help="Further queues, bound and never reached."
)
@_integer_option(
    "--idle-bindings", least=0, most=1_000_000, help="Further bindings that never match."
)
@click.option("--quorum", is_flag=True, help="Declare quorum queues.")
@_integer_option("--priority", least=0, most=255, help="Take the priorities from 0 to N in turn.")
@_integer_option(
    "--ttl", least=0, most=(1 << 32) - 1, help="Milliseconds until each message expires."
)
@click.option("--changing-headers", is_flag=True, help="Give each message headers of its own.")
@click.option(
    "-H",
    "--header",
    "headers",
    type=table_field,
    multiple=True,
    metavar="NAME=TEXT",
    help="Or NAME:=JSON. In a text, {number} and {key} change.",
)
@click.option(
    "--queue-argument",
    "queue_arguments",
    type=table_field,
    multiple=True,
    metavar="NAME=TEXT",
    help="Or NAME:=JSON.",
)
@click.option(
    "--churn",
    type=click.Choice(["connections", "queues", "durable-queues"]),
    metavar="WHAT",
    help="Send no messages: open and close connections, queues or durable-queues.",
)
@click.option("--producer-url", metavar="URL", help="Another node, for the producers.")
@click.option("--consumer-url", metavar="URL", help="Another node, for the consumers.")
@ca_file_option
@click.option(
    "--prefix",
    type=_parse_prefix,
    default="leveret-perf",
    metavar="TEXT",
    help="Starts every name.  [default: leveret-perf]",
)
@click.option(
    "--timeout",
    type=_number_between(float, 0.1, 10**6),
    default=10,
    metavar="SECONDS",
    help="Give up when nothing moves for this long.  [default: 10]",
)
@click.option(
    "--broker-pid",
    type=_number_between(int, 1, 1 << 30),
    metavar="PID",
    help="Report this process's CPU and memory.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@click.option("-q", "--quiet", is_flag=True, help="Print no line each second.")
def perf(
    url: str,
    producer_url: str | None,
    consumer_url: str | None,
    ca_file: str | None,
    prefix: str,
    timeout: float,
    broker_pid: int | None,
    as_json: bool,
    quiet: bool,
    **options: Any,
) -> None:
    """Measure any AMQP broker, and check that every message arrives.

    URL is amqp[s]://user:password@host:port/vhost, and by default this machine's. With
    rabbitmq-stream[+tls]://, it speaks the stream protocol. It uses queues of its own, and removes
    them. The status is 3 if the check fails.
    """
    from leveret.cli.address import parse_amqp_address, parse_stream_address
    from leveret.cli.perf.meter import BrokerGauge, Meter
    from leveret.cli.perf.run import run

    if click.get_current_context().args:  # click's own error would quote them, and any password.
        raise click.UsageError("give one URL, and all else as options")
    if options["duration"] is None:
        options["duration"] = 0 if options["count"] else Workload.duration
    options |= {name: dict(options[name]) for name in ("headers", "queue_arguments")}
    options["backlog"] |= options["replay"]
    if url.startswith(("rabbitmq-stream", "stream")):
        options["protocol"] = "stream"
    parse = parse_stream_address if options["protocol"] == "stream" else parse_amqp_address
    addresses = {
        "admin_address": parse(url, ca_file),
        "producer_address": parse(producer_url or url, ca_file),
        "consumer_address": parse(consumer_url or url, ca_file),
    }
    show = (lambda _: None) if quiet else print_notice if as_json else click.echo
    meter = Meter(show, None if broker_pid is None else BrokerGauge(broker_pid))
    try:
        workload = Workload(**options)
        summary = run(workload, meter, **addresses, prefix=prefix, timeout_s=timeout)
    except WorkloadError as error:
        raise click.UsageError(str(error)) from None
    as_data = asdict(summary) | {"workload": asdict(workload)}
    click.echo(json.dumps(as_data) if as_json else summary.text())
    if summary.error:
        raise CommandError(summary.error)
    if not summary.ok:
        raise SystemExit(FAILED_CHECK_STATUS)
