"""Exchanges."""

from msgspec.structs import asdict

from leveret.broker.routing import exchange
from leveret.broker.session import exchange_operations
from leveret.management.definitions.schemas import ExchangeBody, is_set, new_name
from leveret.management.errors import found
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing, by_names
from leveret.management.http.routing import Right, Routes, Stored
from leveret.management.impact.acting import Check, act_at_home, carry_out_after_waits
from leveret.management.impact.removal import require_deletable, survey_removal
from leveret.management.impact.report import Impact
from leveret.management.impact.survey import Survey
from leveret.management.json_codec import to_table
from leveret.management.statistics.readings import delayed_in
from leveret.management.statistics.shares import with_shares
from leveret.management.views.topology import Exchange, ExchangeInFull, exchange_view
from leveret.runtime.future import Future

_SUMS = ("messages_delayed", "message_stats")

routes = Routes()


def exchange_name(in_path: str) -> str:
    """A path cannot end in the default exchange's empty name."""
    return "" if in_path == "amq.default" else in_path


def exchange_in_path(call: Call) -> exchange.Exchange:
    return found(call.vhost().exchanges.get(exchange_name(call.path["name"])))


def _version(call: Call) -> int | None:
    of = call.vhost().exchanges.get(exchange_name(call.path["name"]))
    return None if of is None else of.id


@routes.add("GET /api/exchanges/{vhost}", Right.MANAGEMENT)
@routes.add("GET /api/exchanges", Right.MANAGEMENT)
async def list_exchanges(call: Call) -> Listing[Exchange]:
    """Exchanges."""
    return Listing(
        ((vhost, each) for vhost in call.vhosts() for each in list(vhost.exchanges.values())),
        exchange_view,
        order=lambda placed: by_names(placed[0].name, placed[1].name),
        quick={"name": lambda placed: placed[1].name},
        text=lambda placed: placed[1].name,
        sums=_SUMS,
        is_idle=lambda placed: _is_idle(placed[1]),
    )


def _is_idle(of: exchange.Exchange) -> bool:
    return not (of.publish_in or of.publish_out or delayed_in(of))


@routes.add("GET /api/exchanges/{vhost}/{name}", Right.MANAGEMENT)
async def get_exchange(call: Call) -> ExchangeInFull:
    """One exchange."""
    view = exchange_view(call, (call.vhost(), exchange_in_path(call)))
    view = with_shares(view, (await call.gather(Exchange)).values(), _SUMS)
    return ExchangeInFull(**asdict(view), incoming=[], outgoing=[])


@routes.add("PUT /api/exchanges/{vhost}/{name}", Right.MANAGEMENT, version=_version)
async def put_exchange(call: Call, body: ExchangeBody) -> Stored:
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
    return Stored(is_new)


@routes.add(
    "DELETE /api/exchanges/{vhost}/{name}", Right.MANAGEMENT, query=("if-unused",), has_dry_run=True
)
async def delete_exchange(call: Call) -> Impact | None:
    """Delete an exchange."""
    doomed, if_unused = exchange_in_path(call), call.flag("if-unused")
    if doomed.delay_queue is not None:
        await act_at_home(call, doomed.delay_queue)

    async def examine(survey: Survey) -> None:
        exchange_operations.require_may_delete_exchange(call.client(), doomed.name)
        await require_deletable(survey, doomed, if_unused)
        await survey_removal(survey, call.vhost(), [doomed])

    async def delete(check: Check) -> Future | None:
        return await call.run(
            exchange_operations.delete_exchange(
                call.client(), doomed.name, if_unused=if_unused, check=check
            )
        )

    return await carry_out_after_waits(call, examine, delete)
