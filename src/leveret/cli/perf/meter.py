"""Measures rates, latencies and CPU: a line each second, and totals from the end of the warm-up."""

import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from leveret.cli.errors import CommandError
from leveret.cli.perf.summary import Summary, format_percentiles, percentiles_us
from leveret.client.perf.histogram import Histogram
from leveret.client.perf.tracker import MessageTracker

_SECOND_NS = 10**9
_LIMITING_CPU_SHARE = 0.9


class BrokerGauge:
    """Reads the CPU time and peak memory of a local broker. If it exits, the last readings stay."""

    def __init__(self, pid: int) -> None:
        self.cpu_s = 0.0
        self.memory_bytes_max = 0
        try:
            self._process = psutil.Process(pid)
            self._process.cpu_times()
        except psutil.Error:
            raise CommandError(f"--broker-pid: cannot look at a process {pid}") from None

    def read(self) -> None:
        with suppress(psutil.Error):
            times = self._process.cpu_times()
            self.cpu_s = times.user + times.system
            self.memory_bytes_max = max(self.memory_bytes_max, self._process.memory_info().rss)


class Meter:
    """Samples a run's counts, prints the progress lines, and fills in the summary."""

    def __init__(self, show: Callable[[str], None], gauge: BrokerGauge | None) -> None:
        self.show = show
        self._gauge = gauge

    def start(
        self, read_counts: Callable[[], dict[str, int]], tracker: MessageTracker, warmup_s: float
    ) -> int:
        """Start measuring and return the current time.

        From then on the meter drains the tracker's latency histograms.
        """
        self._read_counts, self._tracker = read_counts, tracker
        self._started_ns = self._last_line_ns = time.monotonic_ns()
        self._last_counts = read_counts()
        self._warmup_end_ns: int | None = (
            self._started_ns + int(warmup_s * 1e9) if warmup_s else None
        )
        self._measure_from(self._started_ns)
        return self._started_ns

    def tick(self, now_ns: int) -> None:
        """End the warm-up and print a progress line, if either is due."""
        if self._warmup_end_ns is not None and now_ns >= self._warmup_end_ns:
            self._warmup_end_ns = None
            self._collect_latencies()
            self._measure_from(now_ns)
        if self._whole_seconds(now_ns) > self._whole_seconds(self._last_line_ns):
            self._show_line(now_ns)

    def restart(self) -> None:
        """Leave all that has happened so far out of the rates and the CPU times."""
        self._measure_from(time.monotonic_ns())

    def finish(self, summary: Summary, end_ns: int) -> None:
        self._collect_latencies()
        summary.seconds = seconds = max(end_ns - self._measuring_since_ns, 1) / 1e9
        summary.counts = self._read_counts()
        measured = {
            unit: count - self._initial_counts[unit] for unit, count in summary.counts.items()
        }
        summary.rates = {unit: count / seconds for unit, count in measured.items()}
        summary.unit = list(measured)[-1]
        summary.rate = summary.rates[summary.unit]
        summary.latency_us = percentiles_us(self._latency_ns)
        summary.confirm_latency_us = percentiles_us(self._confirm_latency_ns)
        elapsed_ns = time.monotonic_ns() - self._measuring_since_ns
        summary.tool_cpu_share = (time.process_time_ns() - self._cpu_before_ns) / elapsed_ns
        summary.tool_was_limit = summary.tool_cpu_share >= _LIMITING_CPU_SHARE
        if self._gauge is not None and (count := measured[summary.unit]):
            summary.broker_cpu_us = (self._broker_cpu_s() - self._broker_cpu_before_s) * 1e6 / count
            summary.broker_memory_mb = self._gauge.memory_bytes_max / 1e6

    def _whole_seconds(self, time_ns: int) -> int:
        return (time_ns - self._started_ns) // _SECOND_NS

    def _measure_from(self, now_ns: int) -> None:
        self._measuring_since_ns, self._initial_counts = now_ns, self._read_counts()
        self._latency_ns, self._confirm_latency_ns = Histogram(), Histogram()
        self._cpu_before_ns = time.process_time_ns()
        self._broker_cpu_before_s = self._broker_cpu_s()

    def _broker_cpu_s(self) -> float:
        if self._gauge is None:
            return 0
        self._gauge.read()
        return self._gauge.cpu_s

    def _collect_latencies(self) -> Histogram:
        """Move the tracker's latencies into the totals.

        Return those just moved: of deliveries, or of confirms if there were no deliveries.
        """
        tracker = self._tracker
        deliveries, tracker.latency_ns = tracker.latency_ns, Histogram()
        confirms, tracker.confirm_latency_ns = tracker.confirm_latency_ns, Histogram()
        self._latency_ns.merge(deliveries)
        self._confirm_latency_ns.merge(confirms)
        return confirms if deliveries.percentile(100) is None else deliveries

    def _show_line(self, now_ns: int) -> None:
        counts, seconds = self._read_counts(), (now_ns - self._last_line_ns) / 1e9
        cells = [f"{self._whole_seconds(now_ns):4} s"]
        for unit, count in counts.items():
            cells.append(f"{unit} {(count - self._last_counts[unit]) / seconds:9,.0f}/s")
        if latency := percentiles_us(self._collect_latencies()):
            cells.append(
                format_percentiles({name: latency[name] for name in ("p50", "p99", "max")})
            )
        self._last_counts, self._last_line_ns = counts, now_ns
        self._broker_cpu_s()
        self.show("  ".join(cells))
