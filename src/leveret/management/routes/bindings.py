"""Bindings."""

from collections.abc import Iterator
from urllib.parse import quote, unquote

from leveret.broker.binding import Destination
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.queue import Queue
from leveret.broker.session import exchange_operations
from leveret.broker.session.client import Client
from leveret.management.definitions.schemas import BindingBody
from leveret.management.errors import found, is_allowed
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing, by_names
from leveret.management.http.routing import Right, Routes, Stored
from leveret.management.impact.acting import carry_out
from leveret.management.impact.removal import survey_removal
from leveret.management.impact.report import Impact
from leveret.management.impact.survey import Survey
from leveret.management.json_codec import to_table
from leveret.management.routes.exchanges import exchange_name
from leveret.management.routes.queues import queue_in_path
from leveret.management.views.topology import Binding, Link, binding_view, properties_key

_TO_QUEUE = "/api/bindings/{vhost}/e/{source}/q/{queue}"
_TO_EXCHANGE = "/api/bindings/{vhost}/e/{source}/e/{exchange}"

routes = Routes()


def _links_from(vhost: VirtualHost, name: str) -> Iterator[Link]:
    if not name:
        yield from (Link(vhost, queue) for queue in list(vhost.queues.values()))
    elif source := vhost.exchanges.get(name):
        yield from (Link(vhost, each) for each in list(source.bindings.values()))


def _links_to(vhost: VirtualHost, end: Destination | None) -> Iterator[Link]:
    if isinstance(end, Queue):
        yield Link(vhost, end)
    yield from (Link(vhost, each) for each in list(end.inbound_bindings if end else ()))


def _ends(call: Call) -> tuple[str, str, bool]:
    """The source, the destination, and whether that is a queue."""
    path, to_queue = call.path, "queue" in call.path
    destination = path["queue"] if to_queue else exchange_name(path["exchange"])
    return exchange_name(path["source"]), destination, to_queue


def _links_between(call: Call) -> Iterator[Link]:
    vhost, (source, destination, to_queue) = call.vhost(), _ends(call)
    end: Destination | None = (vhost.queues if to_queue else vhost.exchanges).get(destination)
    return (link for link in _links_to(vhost, end) if link.source() == source)


def _order(link: Link) -> str:
    return by_names(link.vhost.name, link.source(), link.destination().name, link.key())


def _require_may_unbind(call: Call, link: Link) -> None:
    client, end = Client(link.vhost, call.user), link.destination()
    exchange_operations.require_may_bind(
        client, link.source(), end.name, link.key(), to_queue=isinstance(end, Queue)
    )
    if isinstance(end, Queue):
        client.queue(end.name)  # Refuses another connection's exclusive queue.


def _view(call: Call, link: Link) -> Binding:
    view = binding_view(call, link)
    if call.flag("rights"):
        view.may_unbind = is_allowed(lambda: _require_may_unbind(call, link))
    return view


def _listing(links: Iterator[Link]) -> Listing[Binding]:
    return Listing(
        links,
        _view,
        _order,
        quick={
            "source": Link.source,
            "destination": lambda link: link.destination().name,
            "routing_key": Link.key,
        },
        text=lambda link: by_names(link.source(), link.destination().name, link.key()),
    )


async def _link_in_path(call: Call) -> Link:
    """Clients differ in whether they escape the already escaped `properties_key` again."""
    wanted, once_escaped = call.path["props"], None
    async for link in call.pacer.each(_links_between(call)):
        key = properties_key(link.key(), link.arguments())
        if key == wanted:
            return link
        if unquote(key) == wanted:
            once_escaped = link
    return found(once_escaped)


@routes.add("GET /api/bindings/{vhost}", Right.MANAGEMENT, query=("explicit", "rights"))
@routes.add("GET /api/bindings", Right.MANAGEMENT, query=("explicit", "rights"))
async def list_bindings(call: Call) -> Listing[Binding]:
    """Bindings, those of the default exchange included."""
    sources = ((vhost, name) for vhost in call.vhosts() for name in list(vhost.exchanges))
    wanted = (source for source in sources if source[1] or not call.flag("explicit"))
    return _listing(link for source in wanted for link in _links_from(*source))


@routes.add("GET /api/exchanges/{vhost}/{name}/bindings/source", Right.MANAGEMENT)
async def list_bindings_from(call: Call) -> Listing[Binding]:
    """The bindings from an exchange."""
    links = _links_from(call.vhost(), exchange_name(call.path["name"]))
    return _listing(links)


@routes.add("GET /api/exchanges/{vhost}/{name}/bindings/destination", Right.MANAGEMENT)
async def list_bindings_to_exchange(call: Call) -> Listing[Binding]:
    """The bindings to an exchange."""
    vhost = call.vhost()
    return _listing(_links_to(vhost, vhost.exchanges.get(call.path["name"])))


@routes.add("GET /api/queues/{vhost}/{name}/bindings", Right.MANAGEMENT)
async def list_bindings_to_queue(call: Call) -> Listing[Binding]:
    """The bindings to a queue."""
    return _listing(_links_to(call.vhost(), queue_in_path(call)))


@routes.add(f"GET {_TO_EXCHANGE}", Right.MANAGEMENT)
@routes.add(f"GET {_TO_QUEUE}", Right.MANAGEMENT)
async def list_bindings_between(call: Call) -> Listing[Binding]:
    """The bindings between these two."""
    return _listing(_links_between(call))


@routes.add(f"POST {_TO_EXCHANGE}", Right.MANAGEMENT)
@routes.add(f"POST {_TO_QUEUE}", Right.MANAGEMENT)
async def bind(call: Call, body: BindingBody) -> Stored:
    """Bind. `Location` ends in the binding's `properties_key`, escaped for a URL."""
    source, destination, to_queue = _ends(call)
    key, arguments = body.key(), to_table(body.arguments)
    committed = call.perform(
        lambda: exchange_operations.bind(
            call.client(), source, destination, key, arguments, to_queue=to_queue
        )
    )
    # One that was there already may have the same arguments in other integer types.
    vhost = call.vhost()
    start = vhost.exchanges[source]
    end: Destination = vhost.queues[destination] if to_queue else vhost.exchanges[destination]
    stored = vhost.find_binding(start, end, key, arguments)  # In a cluster, a new one is to come.
    await call.wait(committed)
    props = properties_key(key, arguments if stored is None else stored.arguments)
    return Stored(True, f"{quote(destination, safe='')}/{quote(props, safe='')}")


@routes.add(f"GET {_TO_EXCHANGE}/{{props}}", Right.MANAGEMENT)
@routes.add(f"GET {_TO_QUEUE}/{{props}}", Right.MANAGEMENT)
async def get_binding(call: Call) -> Binding:
    """One binding, by its `properties_key`."""
    return binding_view(call, await _link_in_path(call))


@routes.add(f"DELETE {_TO_EXCHANGE}/{{props}}", Right.MANAGEMENT, has_dry_run=True)
@routes.add(f"DELETE {_TO_QUEUE}/{{props}}", Right.MANAGEMENT, has_dry_run=True)
async def unbind(call: Call) -> Impact | None:
    """Remove a binding, by its `properties_key`."""
    link = await _link_in_path(call)
    source, destination, to_queue = _ends(call)

    async def examine(survey: Survey) -> None:
        _require_may_unbind(call, link)
        await survey_removal(survey, link.vhost, [link.of])

    return await carry_out(
        call,
        examine,
        lambda: exchange_operations.unbind(
            call.client(), source, destination, link.key(), link.arguments(), to_queue=to_queue
        ),
    )
