"""The route that lists the loaded plugins."""

from leveret.management.context import PluginStatus
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing, listed
from leveret.management.http.routing import Right, Routes

routes = Routes()


@routes.add("GET /api/plugins", Right.MONITORING)
async def list_plugins(call: Call) -> Listing[PluginStatus]:
    """List what each plugin adds, and how often it has failed."""
    return listed(call.context.plugins())
