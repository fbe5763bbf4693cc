"""Routes that create and delete super streams."""

from msgspec import Struct

from leveret.broker.session import super_streams
from leveret.broker.session.super_streams import PARTITIONS_MAX
from leveret.management.definitions.schemas import Arguments, new_name
from leveret.management.errors import bad_request
from leveret.management.handling.call import Call, whole_number
from leveret.management.http.routing import Right, Routes
from leveret.management.impact import execution
from leveret.management.impact.analysis import ImpactAnalysis
from leveret.management.impact.removal import analyse_removal
from leveret.management.impact.report import Impact
from leveret.management.json_codec import to_table

routes = Routes(tag="streams")


class SuperStreamBody(Struct, rename="kebab"):
    """A number of `partitions`, or else `binding-keys` with commas between them.

    The `arguments` are those of each partition, with or without their "x-".
    """

    partitions: int | str | None = None
    binding_keys: str | None = None
    arguments: Arguments = None
    node: str | None = None


@routes.add("PUT /api/stream/super-streams/{vhost}/{name}", Right.MANAGEMENT)
async def put_super_stream(call: Call, body: SuperStreamBody) -> None:
    """Create a super stream: an exchange, and a stream for each partition. It must be new."""
    name, keys = new_name("super stream", call.path["name"]), _binding_keys(body)
    if body.node and call.context.cluster is not None:
        if body.node not in call.members():
            error = bad_request(f"no node '{body.node}' in the cluster")
            raise error.because("not_found", kind="node", name=body.node).at("node")
        call.forward_if_remote(body.node)
    given = {
        f"x-{key.removeprefix('x-')}": value for key, value in dict(body.arguments or {}).items()
    }
    arguments = to_table({"x-queue-leader-locator": "balanced"} | given)
    names = [f"{name}-{key}" for key in keys]
    await call.run(super_streams.create_super_stream(call.client(), name, names, keys, arguments))


def _binding_keys(body: SuperStreamBody) -> list[str]:
    if (body.partitions is None) == (body.binding_keys is None):
        raise bad_request("give either 'partitions' or 'binding-keys'")
    if body.binding_keys is not None:
        return list(filter(None, map(str.strip, body.binding_keys.split(","))))
    count = whole_number("partitions", str(body.partitions))
    return list(map(str, range(min(count, PARTITIONS_MAX + 1))))  # Too many are refused later.


@routes.add("DELETE /api/stream/super-streams/{vhost}/{name}", Right.MANAGEMENT, has_dry_run=True)
async def delete_super_stream(call: Call) -> Impact | None:
    """Delete a super stream, with its partitions and their messages."""
    name = call.path["name"]

    async def analyse(analysis: ImpactAnalysis) -> None:
        partitions = super_streams.deletable_partitions(call.client(), name)
        await analyse_removal(analysis, call.vhost(), [call.vhost().exchange(name), *partitions])

    async def delete(check: execution.Check) -> None:
        check()
        await call.run(super_streams.delete_super_stream(call.client(), name))

    return await execution.execute_async(call, analyse, delete)
