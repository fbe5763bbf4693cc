"""Measure Leveret beside RabbitMQ, by turns, on a machine that is otherwise idle.

With no workload named, it runs them all and rewrites the figures of docs/performance.md.
Data goes under $TMPDIR. It exits 1 if a workload fails, as it does if a message is lost.
"""

import argparse
import json
import shutil
import signal
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.speed import machine, servers, tables
from benchmarks.speed.workloads import GROUPS, SCALE, WARMUP_SECONDS, MeasurementError
from leveret.cli.errors import CommandError
from leveret.client.errors import ClientError

DOCS = Path(__file__).parents[2] / "docs"


def parse(arguments):
    names = {group.name: [each.name for each in group.workloads] for group in GROUPS}
    listing = "\n".join(f"{group}: {' '.join(members)}" for group, members in names.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a workload, or a group of them")
    add("--rounds", type=int, help="the median counts (default: 3 for standard, otherwise 1)")
    add("--seconds", type=float, default=1.5, help="measured in each round (default: 1.5)")
    add("--rabbitmq", metavar="URL", help="a running one, for what needs only AMQP; or 'none'")
    add("--rabbitmq-pid", type=int, metavar="PID", help="of that one, for its use of CPU")
    add("--rabbitmq-stream-port", type=int, metavar="PORT", help="of that one, for streams")
    add("--first-port", type=int, default=24600, metavar="PORT", help="for a throwaway RabbitMQ")
    add("--update", action="store_true", help="put the named workloads into the page too")
    add("--docs", type=Path, default=DOCS, metavar="FOLDER", help="where the page is")
    options = parser.parse_intermixed_args(arguments)
    if unknown := set(options.names).difference(names, *names.values()):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}. There are:\n{listing}")
    if options.seconds <= 0 or (options.rounds is not None and options.rounds < 1):
        parser.error("--rounds and --seconds must be more than 0")
    return options


def start(stack, group, workloads, options):
    """The servers that can take part, by their names in the results."""

    def folder():
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))

    started = {"leveret": stack.enter_context(servers.leveret(folder(), group))}
    if options.rabbitmq == "none" or all(each.leveret_only for each in workloads):
        return started
    if options.rabbitmq is None:
        throwaway = servers.rabbitmq(folder(), group, options.first_port)
        started["rabbitmq"] = stack.enter_context(throwaway)
    elif group.nodes == 1:
        started["rabbitmq"] = servers.Server(
            options.rabbitmq, options.rabbitmq_pid, ports={"stream": options.rabbitmq_stream_port}
        )
    return started


def compare(workload, started, rounds, seconds):
    """The brokers take turns, so that a change in the machine's load meets both."""
    runs = {name: [] for name in started}
    for _ in range(rounds):
        for name, server in started.items():
            runs[name].append(workload.measure(server, seconds))
    return {"rounds": rounds} | {name: _medians(each) for name, each in runs.items() if each[0]}


def _medians(runs):
    columns = {figure: [run[figure] for run in runs] for figure in runs[0]}
    return {
        figure: None if None in values else round(statistics.median(values), 3)
        for figure, values in columns.items()
    }


def note_setting(setting, started):
    if "rabbitmq" in started:
        setting.setdefault("RabbitMQ", started["rabbitmq"].name())
    seconds = [server.start_seconds for server in started.values()]
    if len(seconds) == 2 and all(seconds):
        setting.setdefault("Ready after", "Leveret {:.1f} s, RabbitMQ {:.1f} s".format(*seconds))


def show(name, row):
    cells = [
        f"{who} {tables.outcome(figures):>12}, {tables.figure(figures['broker_cpu_us']):>5} µs,"
        f" tool {figures['tool_cpu_share']:4.0%}"
        for who, figures in row.items()
        if who != "rounds"
    ]
    better = tables.ratio(row)
    print(f"{name:18} {tables.times(better) if better else '':>6} ", " | ".join(cells), flush=True)


def sittings(names):
    """Groups, each with the chosen workloads that share its brokers."""
    for group in GROUPS:
        chosen = [w for w in group.workloads if not names or {group.name, w.name} & set(names)]
        if chosen and group.nodes > 1 and not shutil.which("etcd"):
            print(f"Leaving out {group.name}: it needs etcd (on Debian: etcd-server).")
        elif group is SCALE:  # What 100,000 queues leave behind must not weigh on the next.
            yield from ((group, [each]) for each in chosen)
        elif chosen:
            yield group, chosen


def measure(plan, options):
    """Returns the results, and whether every workload passed."""
    warmup = min(WARMUP_SECONDS, options.seconds)
    setting = machine.describe()
    setting["A round"] = f"{options.seconds:g} s, after {warmup:g} s to warm up"
    print(*setting.values(), sep="; ")
    print("For each broker: the rate, its CPU time for each, and the tool's share of a core.")
    rows, has_passed = {}, True
    for group, workloads in plan:
        with ExitStack() as stack:
            started = start(stack, group, workloads, options)
            note_setting(setting, started)
            for workload in workloads:
                rounds = options.rounds or workload.rounds_max or group.rounds
                try:
                    rows[workload.name] = compare(workload, started, rounds, options.seconds)
                except MeasurementError as error:
                    has_passed = False
                    print(f"{workload.name} FAILED: {error}", flush=True)
                else:
                    show(workload.name, rows[workload.name])
    return {"setting": setting, "workloads": rows}, has_passed


def merged(results, record):
    """Add results to the recorded ones. A table never mixes versions, nor the page machines."""
    earlier = (
        json.loads(record.read_text()) if record.exists() else {"setting": {}, "workloads": {}}
    )
    whole = [group for group in GROUPS if tables.measured_of(group, results)]
    has_whole_tables = len(results["workloads"]) == sum(len(group.workloads) for group in whole)
    for what in ("Processor", "Leveret", "RabbitMQ", "A round"):
        then, now = earlier["setting"].get(what), results["setting"].get(what)
        if not then or not now or then == now:
            continue
        if what not in ("Leveret", "RabbitMQ") or not has_whole_tables:
            sys.exit(f"The page has '{then}', and this run '{now}'. Run all workloads instead.")
        for row in results["workloads"].values():
            row.setdefault("versions", []).append(f"{what} {now.removeprefix(f'{what} ')}")
    return {
        "setting": results["setting"] | earlier["setting"],
        "workloads": earlier["workloads"] | results["workloads"],
    }


def main(arguments=None):
    options = parse(arguments)
    plan = list(sittings(options.names))
    needs_rabbitmq = not all(each.leveret_only for _, workloads in plan for each in workloads)
    if needs_rabbitmq and options.rabbitmq is None and not servers.find_rabbitmq():
        sys.exit(
            "RabbitMQ is not installed. Install it (on Debian it is rabbitmq-server), name a"
            " running one with --rabbitmq URL, or give --rabbitmq none."
        )
    if is_writing := options.update or not options.names:
        from benchmarks.speed import chart  # Now, so that a missing library costs no run.
    try:
        results, has_passed = measure(plan, options)
    except (ClientError, CommandError) as error:
        sys.exit(str(error))
    if is_writing:
        page, record = options.docs / "performance.md", options.docs / "performance.json"
        results = merged(results, record) if options.names else results
        record.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
        page.write_text(tables.fill_in(page.read_text(), results))
        if "chart" in tables.blocks(results):
            chart.draw(results, options.docs / tables.CHART_NAME)
        print(f"Wrote the figures into {page}.")
    return 0 if has_passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the brokers are stopped.
    sys.exit(main())
