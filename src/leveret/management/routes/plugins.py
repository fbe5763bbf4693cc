"""The plugins that are loaded."""

from leveret.management.call import Call
from leveret.management.context import PluginStatus
from leveret.management.listing import Listing, listed
from leveret.management.table import Right, Routes

routes = Routes()


@routes.add("GET /api/plugins", Right.MONITORING)
async def list_plugins(call: Call) -> Listing[PluginStatus]:
    """What each plugin adds, and how often it has failed."""
    return listed(call.context.plugins())
