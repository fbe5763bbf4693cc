"""Metrics in Prometheus's text format, under RabbitMQ's names."""

from collections.abc import AsyncGenerator, AsyncIterator

from leveret.broker.vhost import VirtualHost
from leveret.management import series
from leveret.management.call import Call
from leveret.management.table import Right, Routes, Stream

_TEXT = "text/plain; version=0.0.4; charset=utf-8"

routes = Routes()


@routes.add("GET /metrics", Right.ANYONE, media_type=_TEXT)
async def get_metrics(call: Call) -> Stream[str]:
    """Totals. They name no queue, virtual host or user."""
    return Stream(_aggregated(call))


@routes.add("GET /metrics/per-object", Right.MONITORING, media_type=_TEXT)
async def get_metrics_per_object(call: Call) -> Stream[str]:
    """The totals of the node, and series for each queue, channel and connection."""
    return Stream(_per_object(call))


@routes.add("GET /metrics/detailed", Right.MONITORING, media_type=_TEXT, query=("family", "vhost"))
async def get_detailed_metrics(call: Call) -> Stream[str]:
    """Series for each object, of the families and virtual hosts that are named."""
    return Stream(_detailed(call))


async def _aggregated(call: Call) -> AsyncGenerator[bytes, None]:
    yield series.identity(call, "aggregated") + await series.node_totals(call)
    vhosts = list(call.broker.vhosts.values())
    for group in series.GROUPS:
        for metric in group.metrics:
            if not metric.name.endswith("_total"):  # A sum over objects falls when one goes.
                total = await call.pacer.total(group.members(vhosts), metric.measure)
                yield series.family(f"rabbitmq_{metric.name}", metric.help, {"": total})


async def _per_object(call: Call) -> AsyncGenerator[bytes, None]:
    yield series.identity(call, "per-object") + await series.node_totals(call)
    async for chunk in _objects(call, "rabbitmq_", list(call.broker.vhosts.values()), None):
        yield chunk


async def _detailed(call: Call) -> AsyncGenerator[bytes, None]:
    yield series.identity(call, "detailed")
    names = call.query.getall("vhost", None)
    vhosts = [each for each in call.broker.vhosts.values() if names is None or each.name in names]
    families = call.query.getall("family", [])
    async for chunk in _objects(call, "rabbitmq_detailed_", vhosts, families):
        yield chunk


async def _objects(
    call: Call, prefix: str, vhosts: list[VirtualHost], families: list[str] | None
) -> AsyncIterator[bytes]:
    for group in series.GROUPS:
        for metric in group.metrics:
            if families is None or any(family in families for family in metric.families):
                name = prefix + metric.name
                yield series.family(name, metric.help, {})
                async for batch in call.pacer.batches(group.members(vhosts)):
                    yield series.lines(name, {group.labels(o): metric.measure(o) for o in batch})
