"""Routes that serve metrics in Prometheus's text format, under RabbitMQ's names."""

from leveret.broker.patterns import Pattern, PatternTooSlowError
from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes, Stream
from leveret.management.prometheus import scrapes
from leveret.management.prometheus.objects import Selection
from leveret.management.prometheus.text import MEDIA_TYPE
from leveret.management.statistics.readings import queues_in

routes = Routes()


@routes.add("GET /metrics", Right.ANYONE, media_type=MEDIA_TYPE)
async def get_metrics(call: Call) -> Stream[str]:
    """Return the totals, which name no queue, virtual host or user."""
    return scrapes.aggregated(call)


@routes.add("GET /metrics/per-object", Right.MONITORING, media_type=MEDIA_TYPE)
async def get_metrics_per_object(call: Call) -> Stream[str]:
    """Return the totals, and series for each queue, exchange, channel and connection."""
    return scrapes.per_object(call)


@routes.add(
    "GET /metrics/detailed",
    Right.MONITORING,
    media_type=MEDIA_TYPE,
    query=("family", "vhost", "queue"),
)
async def get_detailed_metrics(call: Call) -> Stream[str]:
    """Return series for each object, for the given families and virtual hosts.

    `queue` is a regular expression that the names of queues must match.
    """
    names = call.all_values("vhost")
    vhosts = [vhost for name, vhost in call.broker.vhosts.items() if not names or name in names]
    queues = list(queues_in(vhosts))
    if len(call.all_values("queue")) > 1:
        raise bad_request("'queue' may be given only once")
    if call.query.get("queue"):
        pattern = Pattern(call.query["queue"])
        try:
            queues = [q async for q in call.slicer.iterate(queues) if pattern.search(q.name)]
        except PatternTooSlowError:
            raise bad_request("the pattern in 'queue' takes too long to match") from None
    return scrapes.detailed(call, Selection(call.broker, vhosts, queues), call.all_values("family"))
