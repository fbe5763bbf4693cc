"""Prints the result of a dry run."""

from collections.abc import Iterator
from typing import Any

from leveret.cli.ctl.output import Value
from leveret.cli.text import printable

# The options of a verb whose route has a dry run.
DRY_RUN: dict[str, str | bool | None] = {"dry_run": False, "at_most": None}

_REPORTED_SEPARATELY = ("messages", "unknown", "dead_lettered", "routes")


class DryRunEnded(Exception):
    """Stops a verb at its first changing request, and carries the dry run's answer to print."""

    def __init__(self, impact: dict[str, Any]) -> None:
        self.answer = Value("\n".join(map(printable, _lines(impact))), impact)


def _lines(impact: dict[str, Any]) -> Iterator[str]:
    totals = impact["totals"]
    unknown = f", and an unknown number in {totals['unknown']} more" if totals["unknown"] else ""
    yield f"Dry run. Messages that would be lost: {totals['messages']}{unknown}"
    if totals["dead_lettered"]:
        yield f"Messages that would be dead-lettered: {totals['dead_lettered']}"
    for loss in impact["losses"]:
        count = "unknown" if loss["messages"] is None else loss["messages"]
        yield f"  {loss['kind']} '{loss['name']}': {'about ' if loss['estimated'] else ''}{count}"
    removed = [
        f"{name} {count}"
        for name, count in totals.items()
        if count and name not in _REPORTED_SEPARATELY
    ]
    if removed:
        yield f"Would be removed: {', '.join(removed)}"
    yield from (f"  {removal['kind']} '{removal['name']}'" for removal in impact["removed"])
    if reach := impact["reach"]:
        counts = (f"{name} {reach[name]}" for name in ("queues", "exchanges", "outranked"))
        yield f"Would apply to: {', '.join(counts)}"
    imported = impact["imported"] or {"sections": {}, "left_out": []}
    for section, counts in imported["sections"].items():
        yield f"{section}: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    yield from (note["sentence"] for note in (*imported["left_out"], *impact["notes"]))
    yield f"To refuse if that has grown, give --at-most {impact['at_most']}"
