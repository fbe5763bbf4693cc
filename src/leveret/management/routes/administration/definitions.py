"""Routes that export and import definitions files."""

import re

from msgspec.structs import replace

from leveret.management.definitions.administrators import require_administrator_left
from leveret.management.definitions_file import importing
from leveret.management.definitions_file.exporting import Export, VhostExport, export_chunks
from leveret.management.definitions_file.impact import analyse_import
from leveret.management.definitions_file.plan import Plan
from leveret.management.handling.access import keep_session
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes, Stream, Upload
from leveret.management.impact.execution import execute
from leveret.management.impact.report import Impact

_IMPORT = {"body_bytes_max": 128 << 20, "query": ("strict",), "has_dry_run": True}

routes = Routes()


def _download(call: Call) -> dict[str, str]:
    name = re.sub(r"[^\w.@-]", "_", call.query.get("download", ""), flags=re.ASCII)
    return {"Content-Disposition": f'attachment; filename="{name}"'} if name else {}


@routes.add("GET /api/all-configuration", Right.ADMINISTRATOR, query=("download",))
@routes.add("GET /api/definitions", Right.ADMINISTRATOR, query=("download",))
async def export_all(call: Call) -> Stream[Export]:
    """Export all definitions, including password hashes."""
    call.record("definitions.exported")
    return Stream(export_chunks(call, None), _download(call))


@routes.add("GET /api/definitions/{vhost}", Right.ADMINISTRATOR, query=("download",))
async def export_vhost(call: Call) -> Stream[VhostExport]:
    """Export one virtual host's queues, exchanges, bindings, policies and parameters."""
    call.record("definitions.exported")
    return Stream(export_chunks(call, call.vhost()), _download(call))


@routes.add("POST /api/definitions/{vhost}", Right.ADMINISTRATOR, **_IMPORT)
@routes.add("POST /api/all-configuration", Right.ADMINISTRATOR, **_IMPORT)
@routes.add("POST /api/definitions", Right.ADMINISTRATOR, **_IMPORT)
async def import_file(call: Call, body: Upload) -> Impact | None:
    """Merge a definitions file into the present definitions. An invalid file changes nothing."""
    shared, is_real = call.shared, not call.route.is_dry_run()
    async with shared.importing, shared.user_changes:
        plan = Plan(call.broker, call.user, call.path.get("vhost"), is_strict=call.flag("strict"))
        await importing.read_file(shared, plan, body.text, requires_section=True)
        users = {  # A password stands for the hash that it will have.
            name: replace(user, password_hash=password or user.password_hash)
            for name, (user, password) in plan.users.items()
        }
        require_administrator_left(call.broker.users, call.user, users)
        if is_real:  # Hashing is slow, so it is done before messages are counted.
            await importing.hash_passwords(shared, plan)
        impact = await execute(call, lambda analysis: analyse_import(analysis, plan), lambda: None)
        if is_real:
            if call.user.name in plan.users:
                await keep_session(call, plan.users[call.user.name][0])
            await importing.apply_plan(shared, plan, call.user, call.actor)
        return impact
