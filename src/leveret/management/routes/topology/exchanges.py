"""Routes for exchanges."""

from msgspec.structs import asdict

from leveret.broker.routing.exchange import Exchange as BrokerExchange
from leveret.broker.session import exchange_operations
from leveret.management.definitions.schemas import ExchangeBody, is_set, new_name
from leveret.management.errors import found
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing, by_names
from leveret.management.http.routing import Right, Routes, WriteResult
from leveret.management.impact.analysis import ImpactAnalysis
from leveret.management.impact.execution import Check, execute_async, forward_if_bounded
from leveret.management.impact.removal import analyse_removal, require_deletable
from leveret.management.impact.report import Impact
from leveret.management.json_codec import to_table
from leveret.management.statistics.aggregation import aggregate
from leveret.management.statistics.readings import delayed_in
from leveret.management.views.topology import Exchange, ExchangeInFull, exchange_view
from leveret.runtime.future import Future

_SUMS = ("messages_delayed", "message_stats")

routes = Routes()


def exchange_name(in_path: str) -> str:
    """Translate `amq.default`, which stands for the default exchange's empty name in a path."""
    return "" if in_path == "amq.default" else in_path


def exchange_in_path(call: Call) -> BrokerExchange:
    return found(call.vhost().exchanges.get(exchange_name(call.path["name"])))


def _current(call: Call) -> int | None:
    exchange = call.vhost().exchanges.get(exchange_name(call.path["name"]))
    return None if exchange is None else exchange.id


@routes.add("GET /api/exchanges/{vhost}", Right.MANAGEMENT)
@routes.add("GET /api/exchanges", Right.MANAGEMENT)
async def list_exchanges(call: Call) -> Listing[Exchange]:
    """List exchanges."""
    return Listing(
        (
            (vhost, exchange)
            for vhost in call.vhosts()
            for exchange in list(vhost.exchanges.values())
        ),
        exchange_view,
        order=lambda item: by_names(item[0].name, item[1].name),
        cheap_fields={"name": lambda item: item[1].name},
        search_text=lambda item: item[1].name,
        summed_fields=_SUMS,
        is_zero=lambda item: _has_no_statistics(item[1]),
    )


def _has_no_statistics(exchange: BrokerExchange) -> bool:
    return not (exchange.publish_in or exchange.publish_out or delayed_in(exchange))


@routes.add("GET /api/exchanges/{vhost}/{name}", Right.MANAGEMENT)
async def get_exchange(call: Call) -> ExchangeInFull:
    """Show one exchange."""
    view = exchange_view(call, (call.vhost(), exchange_in_path(call)))
    view = aggregate(view, (await call.gather(Exchange)).values(), _SUMS)
    return ExchangeInFull(**asdict(view), incoming=[], outgoing=[])


@routes.add("PUT /api/exchanges/{vhost}/{name}", Right.MANAGEMENT, etag_source=_current)
async def put_exchange(call: Call, body: ExchangeBody) -> WriteResult:
    """Declare an exchange."""
    name = exchange_name(new_name("exchange", call.path["name"]))
    arguments, is_new = to_table(body.arguments), name not in call.vhost().exchanges
    declare = exchange_operations.declare_exchange(
        call.client(),
        name,
        body.type,
        durable=is_set(body.durable),
        auto_delete=is_set(body.auto_delete),
        internal=is_set(body.internal),
        arguments=arguments,
    )
    await call.wait(await call.run(declare))
    return WriteResult(is_new)


@routes.add(
    "DELETE /api/exchanges/{vhost}/{name}", Right.MANAGEMENT, query=("if-unused",), has_dry_run=True
)
async def delete_exchange(call: Call) -> Impact | None:
    """Delete an exchange."""
    to_delete, if_unused = exchange_in_path(call), call.flag("if-unused")
    if to_delete.delay_queue is not None:
        await forward_if_bounded(call, to_delete.delay_queue)

    async def analyse(analysis: ImpactAnalysis) -> None:
        exchange_operations.require_may_delete_exchange(call.client(), to_delete.name)
        await require_deletable(analysis, to_delete, if_unused=if_unused)
        await analyse_removal(analysis, call.vhost(), [to_delete])

    async def delete(check: Check) -> Future | None:
        return await call.run(
            exchange_operations.delete_exchange(
                call.client(), to_delete.name, if_unused=if_unused, check=check
            )
        )

    return await execute_async(call, analyse, delete)
