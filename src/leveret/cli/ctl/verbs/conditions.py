"""Fetches and formats the broker's conditions for `status` and `cluster_status`."""

from leveret.cli.ctl.verb import Invocation, Item

_QUEUES_SHOWN = 20


def fetch_conditions(call: Invocation, query: str = "") -> list[Item]:
    """Return the conditions that hold now. A broker of an earlier release has no such list."""
    return call.api.find(f"health/conditions{query}") or []


def describe_conditions(conditions: list[Item]) -> list[str]:
    lines = []
    for condition in conditions:
        heading = "{severity}: {name} (on {nodes}): {sentence}"
        lines.append(heading.format(**condition, nodes=", ".join(condition["seen_by"])))
        if condition["detail"]:
            lines.append(f"  {condition['detail']}")
        shown = condition["queues"][:_QUEUES_SHOWN]
        lines += [f"  {queue['readable_name']}" for queue in shown]
        if shown and (more := condition["parameters"]["count"] - len(shown)):
            lines.append(f"  and {more:,} more")
        lines.append(f"  What to do: {condition['remedy']}")
    return lines
