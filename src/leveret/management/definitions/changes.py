"""Changes to definitions that take several steps, shared by the routes and the import."""

import logging
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from leveret.broker.access.users import User, has_same_password
from leveret.broker.broker import Broker
from leveret.broker.definitions.parameters import require_valid_parameter
from leveret.broker.definitions.policy import Policy
from leveret.broker.errors import precondition_failed, require_name
from leveret.broker.events.actor import Actor
from leveret.broker.records import (
    UNLIMITED,
    ParameterRecord,
    PermissionRecord,
    PolicyRecord,
    UserRecord,
    VhostRecord,
)
from leveret.management.context import Context
from leveret.management.definitions import schemas
from leveret.management.json_codec import from_json, require_shallow, to_json
from leveret.runtime.future import Future

# RabbitMQ stores these two as parameters, so they appear in its lists and exports of those.
LIMITS_COMPONENT = "vhost-limits"
OPERATOR_POLICY_COMPONENT = "operator_policy"

_log = logging.getLogger("leveret.parameters")


@dataclass(frozen=True)
class VhostLimits:
    """The limits of a virtual host, given as a parameter. They replace all its present limits."""

    vhost: str
    limits: dict[str, int]

    def applied_to(self, record: VhostRecord) -> VhostRecord:
        limits = dict.fromkeys(schemas.VHOST_LIMITS, UNLIMITED) | self.limits
        return replace(record, **schemas.limit_fields(schemas.VHOST_LIMITS, limits))


Parameter = ParameterRecord | PolicyRecord | VhostLimits


def put_vhost(broker: Broker, record: VhostRecord, creator: User, actor: Actor) -> Future:
    """Create or change a virtual host. The creator of a new one gets full permissions in it."""
    is_new = record.name not in broker.vhosts
    committed = broker.put_definition(record, actor)
    if is_new and broker.users.is_listed(creator):
        full = PermissionRecord(0, creator.name, record.name, ".*", ".*", ".*")
        committed = committed.join(broker.put_definition(full, actor))
    return committed


async def hash_password(context: Context, password: str | None) -> dict[str, str]:
    """Return the fields of a user's record that a new password sets."""
    if not password:
        return {}
    broker = context.broker
    algorithm = broker.options.hashing_algorithm
    new_hash = broker.logins.request_hash(algorithm, password.encode())
    await context.wait(new_hash)
    return {"password_hash": new_hash.result(), "hashing_algorithm": algorithm}


def put_user(broker: Broker, record: UserRecord, password: str | None, actor: Actor) -> Future:
    committed = broker.put_definition(record, actor)
    user = broker.users.by_name.get(record.name)
    if password and user is not None and has_same_password(user.record, record):
        broker.logins.cache_password(user, password.encode())
    return committed


def read_parameter(vhost: str, component: str, name: str, value: object) -> Parameter:
    """Parse and validate a parameter. A global one has an empty `vhost` and `component`."""
    require_shallow(value)
    text = to_json(value)
    if component == LIMITS_COMPONENT:
        limits = from_json(text, dict[str, schemas.LimitValue]) if value else {}
        schemas.limit_fields(schemas.VHOST_LIMITS, limits)
        return VhostLimits(vhost, limits)
    if component == OPERATOR_POLICY_COMPONENT:
        return Policy(from_json(text, schemas.PolicyBody).record(vhost, name, operator=True)).record
    if vhost:
        require_name("component", component)
    if component == "policy":
        raise precondition_failed("a policy cannot be set as a parameter")
    record = ParameterRecord(0, vhost, component, name, text)
    require_valid_parameter(record)
    return record


def put_parameter(broker: Broker, parameter: Parameter, actor: Actor) -> Future:
    if isinstance(parameter, VhostLimits):
        return broker.put_definition(
            parameter.applied_to(broker.vhosts[parameter.vhost].record), actor
        )
    if parameter.vhost:
        broker.vhosts[parameter.vhost].require_open()
    if isinstance(parameter, PolicyRecord):
        return broker.put_definition(parameter, actor)
    if parameter.component and parameter.component not in broker.parameters.components:
        # The value is not logged, since it may hold passwords.
        _log.warning(
            "The %r parameter %r in vhost %r is stored, but nothing in Leveret runs it.",
            parameter.component,
            parameter.name,
            parameter.vhost,
        )
    return broker.put_definition(parameter, actor)


def value_of(record: ParameterRecord) -> object:
    return msgspec.json.decode(record.value_json)
