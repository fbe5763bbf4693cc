"""Routes that serve metrics in Prometheus's text format, under RabbitMQ's names."""

import contextlib
from collections.abc import AsyncGenerator

from leveret.broker.definitions.vhost import VirtualHost
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes, Stream
from leveret.management.prometheus import node, objects, text

_TEXT = "text/plain; version=0.0.4; charset=utf-8"

routes = Routes()


@routes.add("GET /metrics", Right.ANYONE, media_type=_TEXT)
async def get_metrics(call: Call) -> Stream[str]:
    """Return the totals, which name no queue, virtual host or user."""
    return _scrape(call, "aggregated", _aggregated(call))


@routes.add("GET /metrics/per-object", Right.MONITORING, media_type=_TEXT)
async def get_metrics_per_object(call: Call) -> Stream[str]:
    """Return the totals, and series for each queue, channel and connection."""
    return _scrape(call, "per-object", _per_object(call))


@routes.add("GET /metrics/detailed", Right.MONITORING, media_type=_TEXT, query=("family", "vhost"))
async def get_detailed_metrics(call: Call) -> Stream[str]:
    """Return series for each object, for the given families and virtual hosts."""
    names, families = call.all_values("vhost"), call.all_values("family")
    vhosts = [vhost for name, vhost in call.broker.vhosts.items() if not names or name in names]
    return _scrape(call, "detailed", _objects(call, "rabbitmq_detailed_", vhosts, families))


def _scrape(call: Call, endpoint: str, local: AsyncGenerator[bytes, None]) -> Stream[str]:
    async def chunks() -> AsyncGenerator[bytes, None]:
        if not call.is_relayed:
            yield node.identity(call, endpoint)
        stream = call.peers.metric_chunks(call, local)
        async with contextlib.aclosing(stream):
            async for chunk in stream:
                yield chunk

    return Stream(chunks())


async def _aggregated(call: Call) -> AsyncGenerator[bytes, None]:
    yield await node.node_totals(call) + await node.replication_totals(call)
    vhosts = list(call.broker.vhosts.values())
    for group in objects.GROUPS:
        for metric in group.metrics:
            # A sum of counters would fall when an object is deleted.
            if not metric.name.endswith("_total"):
                total = await call.slicer.total(group.members(call.broker, vhosts), metric.measure)
                yield text.family(f"rabbitmq_{metric.name}", metric.help, {"": total})


async def _per_object(call: Call) -> AsyncGenerator[bytes, None]:
    yield await node.node_totals(call) + await node.replication_totals(call)
    async for chunk in node.replica_series(call):
        yield chunk
    async for chunk in _objects(call, "rabbitmq_", list(call.broker.vhosts.values()), None):
        yield chunk


async def _objects(
    call: Call, prefix: str, vhosts: list[VirtualHost], families: list[str] | None
) -> AsyncGenerator[bytes, None]:
    for group in objects.GROUPS:
        for metric in group.metrics:
            if families is None or any(family in families for family in metric.families):
                name = prefix + metric.name
                yield text.family(name, metric.help, {})
                async for batch in call.slicer.batches(group.members(call.broker, vhosts)):
                    yield text.lines(
                        name, {group.labels(item): metric.measure(item) for item in batch}
                    )
