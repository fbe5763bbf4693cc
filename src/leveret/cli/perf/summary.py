"""The outcome of a run. `--json` prints it field by field."""

from dataclasses import dataclass, field

from leveret.client.perf.histogram import Histogram

Percentiles = dict[str, int]

_PERCENTILES = {"p50": 50.0, "p90": 90.0, "p99": 99.0, "p99.9": 99.9, "max": 100.0}


def percentiles_us(nanoseconds: Histogram) -> Percentiles | None:
    values = {name: nanoseconds.percentile(percent) for name, percent in _PERCENTILES.items()}
    return {name: round(ns / 1000) for name, ns in values.items() if ns is not None} or None


@dataclass
class Summary:
    """The figures of a run.

    Counts cover all of it, while rates, latencies and CPU leave out the warm-up.
    """

    broker: str = ""
    ok: bool = False
    error: str | None = None
    seconds: float = 0
    unit: str = "received"  # What `rate` counts.
    rate: float = 0
    rates: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    latency_us: Percentiles | None = None
    confirm_latency_us: Percentiles | None = None
    lost: int | None = None  # None means that this was not checked.
    duplicated: int | None = None
    out_of_order: int | None = None
    unexpected: int = 0
    nacked: int = 0
    returned: int = 0
    unconfirmed: int = 0
    behind_schedule: int = 0
    blocked_seconds: float = 0
    tool_cpu_share: float = 0
    tool_was_limit: bool = False
    broker_cpu_us: float | None = None
    broker_memory_mb: float | None = None

    def failed_checks(self) -> dict[str, int]:
        """Return how many messages failed each check, for the checks that any failed."""
        counts = {
            "lost": self.lost,
            "duplicated": self.duplicated,
            "out of order": self.out_of_order,
            "damaged or misrouted": self.unexpected,
            "nacked": self.nacked,
            "returned": self.returned,
            "never confirmed": self.unconfirmed,
        }
        return {check: count for check, count in counts.items() if count}

    def text(self) -> str:
        rows = {"Broker": self.broker, "Measured": f"{self.seconds:.2f} s"}
        for unit, count in self.counts.items():
            rows[unit.capitalize()] = f"{self.rates[unit]:,.0f}/s, {count:,} in all"
        if self.latency_us:
            rows["Latency"] = format_percentiles(self.latency_us)
        if self.confirm_latency_us:
            rows["Until confirmed"] = format_percentiles(self.confirm_latency_us)
        if self.behind_schedule:
            rows["Behind"] = f"{self.behind_schedule:,} were due and not sent: --rate was not met"
        if self.blocked_seconds:
            rows["Blocked"] = f"for {self.blocked_seconds:.1f} s, by the broker"
        if self.broker_cpu_us is not None:
            memory = f"at most {self.broker_memory_mb:,.0f} MB"
            rows["Broker's cost"] = f"{self.broker_cpu_us:,.2f} us of CPU for each, {memory}"
        rows["This tool"] = f"used {self.tool_cpu_share:.0%} of a core" + (
            ", and was the limit: the broker may be faster" if self.tool_was_limit else ""
        )
        if verdict := self._verdict():
            rows["Check"] = verdict
        return "\n".join(f"{name:16} {value}" for name, value in rows.items())

    def _verdict(self) -> str | None:
        if failed := self.failed_checks():
            return "FAILED: " + ", ".join(f"{count:,} {check}" for check, count in failed.items())
        if self.error:
            return "not finished"
        if self.lost is None:
            return None
        if self.duplicated is None:
            return "the queues held every message"
        order = "; no order is promised" if self.out_of_order is None else " and in order"
        return f"every message arrived once{order}"


def format_percentiles(microseconds: Percentiles) -> str:
    return ", ".join(f"{name} {us / 1000:,.3f}" for name, us in microseconds.items()) + " ms"
