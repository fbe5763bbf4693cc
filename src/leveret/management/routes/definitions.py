"""Definitions files."""

import re

from leveret.management.definitions.exporting import Export, VhostExport, export_chunks
from leveret.management.definitions.importing import import_definitions
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes, Stream, Upload

_FILE_BYTES_MAX = 128 << 20

routes = Routes()


def _download(call: Call) -> dict[str, str]:
    name = re.sub(r"[^\w.@-]", "_", call.query.get("download", ""), flags=re.ASCII)
    return {"Content-Disposition": f'attachment; filename="{name}"'} if name else {}


@routes.add("GET /api/all-configuration", Right.ADMINISTRATOR, query=("download",))
@routes.add("GET /api/definitions", Right.ADMINISTRATOR, query=("download",))
async def export_all(call: Call) -> Stream[Export]:
    """Everything but messages, password hashes included."""
    return Stream(export_chunks(call, None), _download(call))


@routes.add("GET /api/definitions/{vhost}", Right.ADMINISTRATOR, query=("download",))
async def export_vhost(call: Call) -> Stream[VhostExport]:
    """One virtual host's queues, exchanges, bindings, policies and parameters."""
    return Stream(export_chunks(call, call.vhost()), _download(call))


@routes.add("POST /api/definitions/{vhost}", Right.ADMINISTRATOR, body_bytes_max=_FILE_BYTES_MAX)
@routes.add("POST /api/all-configuration", Right.ADMINISTRATOR, body_bytes_max=_FILE_BYTES_MAX)
@routes.add("POST /api/definitions", Right.ADMINISTRATOR, body_bytes_max=_FILE_BYTES_MAX)
async def import_file(call: Call, body: Upload) -> None:
    """Merge a definitions file into what there is. An invalid one changes nothing."""
    await import_definitions(call.shared, body.text, call.user, call.path.get("vhost"))
