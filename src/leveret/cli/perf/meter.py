"""Rates, latencies and CPU: a line each second, and totals from the end of the warm-up."""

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
    """Of a broker on this machine. Once it has gone, the last readings stand."""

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
    def __init__(self, show: Callable[[str], None], gauge: BrokerGauge | None) -> None:
        self.show = show
        self._gauge = gauge

    def start(
        self, count: Callable[[], dict[str, int]], ledger: MessageTracker, warmup_s: float
    ) -> int:
        """Returns the time. It takes over the ledger's latencies as it goes."""
        self._count, self._tracker = count, ledger
        self._started_ns = self._shown_ns = time.monotonic_ns()
        self._shown = count()
        self._warm_ns: int | None = self._started_ns + int(warmup_s * 1e9) if warmup_s else None
        self._measure_from(self._started_ns)
        return self._started_ns

    def tick(self, now_ns: int) -> None:
        if self._warm_ns is not None and now_ns >= self._warm_ns:
            self._warm_ns = None
            self._collect_latencies()
            self._measure_from(now_ns)
        if self._whole_seconds(now_ns) > self._whole_seconds(self._shown_ns):
            self._show_line(now_ns)

    def finish(self, summary: Summary, end_ns: int) -> None:
        self._collect_latencies()
        summary.seconds = seconds = max(end_ns - self._from_ns, 1) / 1e9
        summary.counts = self._count()
        measured = {what: count - self._before[what] for what, count in summary.counts.items()}
        summary.rates = {what: count / seconds for what, count in measured.items()}
        summary.unit = list(measured)[-1]
        summary.rate = summary.rates[summary.unit]
        summary.latency_us = percentiles_us(self._latency_ns)
        summary.confirm_latency_us = percentiles_us(self._confirm_latency_ns)
        elapsed_ns = time.monotonic_ns() - self._from_ns
        summary.tool_cpu_share = (time.process_time_ns() - self._cpu_before_ns) / elapsed_ns
        summary.tool_was_limit = summary.tool_cpu_share >= _LIMITING_CPU_SHARE
        if self._gauge is not None and (count := measured[summary.unit]):
            summary.broker_cpu_us = (self._broker_cpu_s() - self._broker_cpu_before_s) * 1e6 / count
            summary.broker_memory_mb = self._gauge.memory_bytes_max / 1e6

    def _whole_seconds(self, time_ns: int) -> int:
        return (time_ns - self._started_ns) // _SECOND_NS

    def _measure_from(self, now_ns: int) -> None:
        self._from_ns, self._before = now_ns, self._count()
        self._latency_ns, self._confirm_latency_ns = Histogram(), Histogram()
        self._cpu_before_ns = time.process_time_ns()
        self._broker_cpu_before_s = self._broker_cpu_s()

    def _broker_cpu_s(self) -> float:
        if self._gauge is None:
            return 0
        self._gauge.read()
        return self._gauge.cpu_s

    def _collect_latencies(self) -> Histogram:
        """Returns the latest: of deliveries, or without any of confirms."""
        ledger = self._tracker
        deliveries, ledger.latency_ns = ledger.latency_ns, Histogram()
        confirms, ledger.confirm_latency_ns = ledger.confirm_latency_ns, Histogram()
        self._latency_ns.merge(deliveries)
        self._confirm_latency_ns.merge(confirms)
        return confirms if deliveries.percentile(100) is None else deliveries

    def _show_line(self, now_ns: int) -> None:
        counts, seconds = self._count(), (now_ns - self._shown_ns) / 1e9
        cells = [f"{self._whole_seconds(now_ns):4} s"]
        for what, count in counts.items():
            cells.append(f"{what} {(count - self._shown[what]) / seconds:9,.0f}/s")
        if latency := percentiles_us(self._collect_latencies()):
            cells.append(
                format_percentiles({name: latency[name] for name in ("p50", "p99", "max")})
            )
        self._shown, self._shown_ns = counts, now_ns
        self._broker_cpu_s()
        self.show("  ".join(cells))
