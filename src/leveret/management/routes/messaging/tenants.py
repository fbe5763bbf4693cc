"""The route that shows who has the most messages in a queue."""

from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes
from leveret.management.routes.messaging.inspection import readable_queue_in_path
from leveret.management.views.tenants import TENANTS_SHOWN, Tenants, tenants_view

_SHOWN_MAX = 1000

routes = Routes()


@routes.add("GET /api/queues/{vhost}/{name}/tenants", Right.MANAGEMENT, query=("count",))
async def list_tenants(call: Call) -> Tenants:
    """List the values of a queue's `x-fair-by` header that have the most ready messages."""
    shown = call.integer("count", TENANTS_SHOWN)
    if shown > _SHOWN_MAX:
        error = bad_request(f"count may be at most {_SHOWN_MAX}")
        raise error.because("too_large", max=_SHOWN_MAX).at("count")
    queue = readable_queue_in_path(call)
    view = tenants_view(queue, shown)
    if view is None:
        raise bad_request(
            f"{queue.description()} does not count by tenant:"
            " that takes x-fair-by or the policy key fair-by, and no ordered groups"
        )
    return view
