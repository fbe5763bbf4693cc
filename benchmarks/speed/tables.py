"""Results as Markdown, and their places in the page.

Results are `{"setting": {what: text}, "workloads": {name: row}}`. A row has its `rounds`, and the
figures of `leveret` and, if it was measured, of `rabbitmq`. Its `versions` are those that differ
from the setting's.
"""

import re

from benchmarks.speed.workloads import FEATURES, GROUPS, SCALE, SIZES

CHART_NAME = "performance.svg"
NOTHING = "-"

_UNMEASURED = "Not measured; `make bench` fills this in."


def figure(value):
    """Three significant digits, which is more than a second run would repeat."""
    if value is None:
        return NOTHING
    rounded = float(f"{value:.3g}")
    return (
        f"{rounded:,.0f}"
        if rounded >= 100
        else f"{rounded:#.3g}"
        if rounded >= 1
        else f"{rounded:.2f}"
    )


def outcome(figures):
    if not figures:
        return NOTHING
    return f"p99 {figure(figures['p99_us'])} µs" if "p99_us" in figures else figure(figures["rate"])


def ratio(row):
    """How many times better Leveret did, or None."""
    ours, theirs = row["leveret"], row.get("rabbitmq")
    if not theirs or not theirs["rate"]:
        return None
    return theirs["p99_us"] / ours["p99_us"] if "p99_us" in ours else ours["rate"] / theirs["rate"]


def times(value):
    return f"{value:.{0 if value >= 20 else 1 if value >= 2 else 2}f}\N{MULTIPLICATION SIGN}"


def _table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _comparison(measured):
    rows = []
    for workload, row in measured:
        ours, theirs, better = row["leveret"], row.get("rabbitmq") or {}, ratio(row)
        verdict = NOTHING if better is None else times(better)
        rows.append([
            f"`{workload.name}`",
            workload.what,
            outcome(ours),
            outcome(theirs),
            f"**{verdict}, slower**" if better and better < 1 else verdict,
            " / ".join(figure(each.get("broker_cpu_us")) for each in (ours, theirs)),
            f"{ours['tool_cpu_share']:.0%}",
        ])  # fmt: skip
    columns = ["Workload", "What it is", "Leveret", "RabbitMQ", "Ratio", "CPU, µs", "Tool"]
    if all(row["leveret"]["broker_cpu_us"] is None for _, row in measured):
        for cells in (columns, *rows):
            del cells[5]
    return _table(columns, rows)


def _by_size(measured):
    rows = {}
    for workload, row in measured:
        cells = rows.setdefault(workload.what, dict.fromkeys(SIZES, NOTHING))
        cells[int(workload.name.rpartition("-")[2])] = figure(row["leveret"]["broker_cpu_us"])
    columns = ["Queues, each with a binding", *(f"{size:,}" for size in SIZES)]
    return _table(columns, [[what, *cells.values()] for what, cells in rows.items()])


def _shares(measured):
    rates = {workload.name: row["leveret"]["rate"] for workload, row in measured}
    plain = rates.get(FEATURES.workloads[0].name)
    return _table(
        ["Workload", "What it is", "Leveret", "Share", "CPU, µs"],
        [
            [
                f"`{workload.name}`",
                workload.what,
                figure(rates[workload.name]),
                f"{rates[workload.name] / plain:.0%}" if plain else NOTHING,
                figure(row["leveret"]["broker_cpu_us"]),
            ]
            for workload, row in measured
        ],
    )


def measured_of(group, results):
    rows = results["workloads"]
    return [(each, rows[each.name]) for each in group.workloads if each.name in rows]


def _rounds(measured):
    most = max(row["rounds"] for _, row in measured)
    fewer = [f"`{each.name}` {row['rounds']}" for each, row in measured if row["rounds"] < most]
    versions = dict.fromkeys(each for _, row in measured for each in row.get("versions", []))
    others = f" This table was measured with {' and '.join(versions)}." if versions else ""
    return f"Rounds: {'; '.join([str(most), *fewer])}.{others}"


def _losses(results):
    ratios = {name: ratio(row) for name, row in results["workloads"].items()}
    compared = {name: value for name, value in ratios.items() if value is not None}
    if slower := [f"`{name}`" for name, value in compared.items() if value < 1]:
        return f"Of {len(compared)} workloads compared, RabbitMQ won {', '.join(slower)}."
    closest = min(compared, key=compared.get)
    return f"RabbitMQ won none of the {len(compared)} workloads. It came closest on `{closest}`."


def blocks(results):
    """By the name of its place in the page."""
    found = {}
    if setting := results["setting"]:
        found["setting"] = _table(["Measured with", ""], map(list, setting.items()))
    for group in GROUPS:
        if measured := measured_of(group, results):
            draw = _by_size if group is SCALE else _shares if group is FEATURES else _comparison
            found[group.name] = f"{draw(measured)}\n\n{_rounds(measured)}"
    if any(map(ratio, results["workloads"].values())):
        found["chart"] = f"![Leveret's speed as a multiple of RabbitMQ's]({CHART_NAME})"
        found["losses"] = _losses(results)
    return found


def fill_in(page, results):
    """Replaces all between `<!-- NAME -->` and `<!-- end -->`, so that no old figure stays."""
    found = blocks(results)
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda place: f"<!-- {place[1]} -->\n{found.get(place[1], _UNMEASURED)}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )
