"""The routes of RabbitMQ's shovel management plugin."""

import time

import msgspec
from msgspec import UNSET, Struct, UnsetType

from leveret.management.call import Call
from leveret.management.errors import found
from leveret.management.listing import Listing, listed
from leveret.plugin import Registry
from leveret.shovel.service import COMPONENT, Shovels
from leveret.shovel.worker import Worker

_ONE = "/api/shovels/vhost/{vhost}/{name}"


class Shovel(Struct):
    node: str
    vhost: str
    name: str
    type: str
    state: str
    timestamp: str
    blocked_status: str
    forwarded: int
    remaining: int | UnsetType = UNSET
    reason: str | UnsetType = UNSET
    src_protocol: str = "amqp091"
    src_uri: str | UnsetType = UNSET
    src_queue: str | UnsetType = UNSET
    src_exchange: str | UnsetType = UNSET
    src_exchange_key: str | UnsetType = UNSET
    dest_protocol: str = "amqp091"
    dest_uri: str | UnsetType = UNSET
    dest_queue: str | UnsetType = UNSET
    dest_exchange: str | UnsetType = UNSET
    dest_exchange_key: str | UnsetType = UNSET


def add_routes(registry: Registry, shovels: Shovels) -> None:
    def named(call: Call) -> Worker:
        return found(shovels.workers.get((call.path["vhost"], call.path["name"])))

    async def list_shovels(call: Call) -> Listing[Shovel]:
        """Shovels, and what holds each up."""
        vhosts = {vhost.name for vhost in call.vhosts()}
        workers = [shovels.workers[key] for key in sorted(shovels.workers) if key[0] in vhosts]
        return listed([_view(call.node, worker) for worker in workers])

    async def get_shovel(call: Call) -> Shovel:
        """One shovel."""
        return _view(call.node, named(call))

    async def restart_shovel(call: Call) -> None:
        """Close a shovel's connections, and start it anew."""
        shovels.restart(named(call).record)

    async def delete_shovel(call: Call) -> None:
        """Delete a shovel's parameter."""
        record = named(call).record
        await call.wait(call.broker.parameters.delete((record.vhost, COMPONENT, record.name)))

    registry.add_route("GET /api/shovels", list_shovels, "monitoring")
    registry.add_route("GET /api/shovels/{vhost}", list_shovels, "monitoring")
    registry.add_route(f"GET {_ONE}", get_shovel, "monitoring")
    registry.add_route(f"DELETE {_ONE}/restart", restart_shovel, "policymaker")
    registry.add_route(f"DELETE {_ONE}", delete_shovel, "policymaker")


def _view(node: str, worker: Worker) -> Shovel:
    progress = worker.progress
    shovel = Shovel(
        node=node,
        vhost=worker.record.vhost,
        name=worker.record.name,
        type="dynamic",
        state=worker.state,
        timestamp=time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(worker.since)),
        blocked_status="blocked" if progress.is_blocked else "running",
        forwarded=progress.forwarded,
        remaining=UNSET if progress.remaining is None else progress.remaining,
        reason=worker.reason or UNSET,
    )
    ends = {key.replace("-", "_"): text for key, text in worker.shown.items()}
    return msgspec.structs.replace(shovel, **ends)
