"""The ratios as bars. With no background and only middle tones, it suits light and dark pages."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.speed.tables import measured_of, outcome, ratio, times
from benchmarks.speed.workloads import GENERAL, STANDARD

_INK, _FASTER, _SLOWER = "#737d88", "#2f8fbf", "#e0762e"
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "leveret",  # The same figures give the same file.
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10.5,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
}


def draw(results, path):
    groups = [measured_of(group, results) for group in (STANDARD, GENERAL)]
    bars = [
        (workload.name, row, gap)
        for gap, measured in enumerate(groups)
        for workload, row in measured
        if ratio(row)
    ]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 1.3 + 0.27 * len(bars)), layout="constrained")
        _plot(figure.subplots(), bars, results["setting"]["RabbitMQ"])
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def _plot(axes, bars, rival):
    places = [index + 0.7 * gap for index, (_, _, gap) in enumerate(bars)]
    ratios = [ratio(row) for _, row, _ in bars]
    axes.set_xscale("log")
    colours = [_FASTER if value >= 1 else _SLOWER for value in ratios]
    axes.barh(places, [value - 1 for value in ratios], left=1, height=0.66, color=colours)
    for place, value in zip(places, ratios, strict=True):
        axes.text(max(value, 1) * 1.04, place, times(value), va="center", weight="bold")
    low, high = min([1, *ratios]) / 1.05, max([2, *ratios]) * 1.45
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick}\N{MULTIPLICATION SIGN}" for tick in ticks])
    axes.set_yticks(places, [name for name, _, _ in bars])
    axes.set(xlim=(low, high), ylim=(max(places, default=0) + 0.7, -0.7), axisbelow=True)
    axes.set_xlabel(f"Leveret's speed as a multiple of {rival}'s, on a logarithmic scale")
    axes.set_title("Rates a second,\nLeveret / RabbitMQ", x=1.015, ha="left", size=10.5)
    figures = axes.secondary_yaxis("right")
    pairs = [f"{outcome(row['leveret'])} / {outcome(row['rabbitmq'])}" for _, row, _ in bars]
    figures.set_yticks(places, pairs)
    axes.grid(axis="x", color=_INK, alpha=0.2)
    axes.axvline(1, color=_INK, linewidth=1)
    axes.minorticks_off()
    for each in (axes, figures):
        each.tick_params(length=0, pad=6)
        each.spines[:].set_visible(False)
