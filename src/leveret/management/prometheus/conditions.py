"""The metrics of conditions, and of queues that are down or at risk. They name no object."""

from leveret.management.handling.call import SharedState
from leveret.management.health.conditions import CONDITIONS
from leveret.management.prometheus.text import family, labels


async def condition_families(shared: SharedState) -> bytes:
    health = shared.health
    await health.refresh()
    states = {
        labels(condition=name, severity=CONDITIONS[name].severity): int(name in health.active)
        for name in health.observable
    }
    rows = []
    if shared.context.cluster is not None:
        scan = health.scan
        rows += [
            ("led", "Replicated queues that this node leads", scan.led),
            (
                "unprotected",
                "Queues that this node leads, and that would stop if one more replica failed",
                scan.unprotected,
            ),
        ]
    rows.append(
        ("unavailable", "Queues that are down, as this node sees it", health.unavailable_queues())
    )
    return family("leveret_condition", "1 while the condition holds", states) + b"".join(
        [family(f"leveret_queues_{name}", text, {"": count}) for name, text, count in rows]
    )
