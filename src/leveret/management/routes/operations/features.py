"""Routes for RabbitMQ's feature flags and deprecated features."""

from msgspec import Struct

from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing, listed
from leveret.management.http.routing import Right, Routes
from leveret.management.statistics.readings import queues_in, sessions_of
from leveret.management.views.definitions import is_stomp_subscription
from leveret.message.table import split_table

_FLAGS = {
    "detailed_queues_endpoint": "The route /api/queues/detailed",
    "drop_unroutable_metric": "Unroutable messages that are dropped are counted",
    "empty_basic_get_metric": "Gets from an empty queue are counted",
    "implicit_default_bindings": "Bindings of the default exchange are implicit",
    "maintenance_mode_status": "A node can be drained and revived",
    "mqtt_v5": "MQTT 5.0",
    "quorum_queue": "Queues of type quorum",
    "quorum_queue_non_voters": "A new replica counts only once it has caught up",
    "rabbit_exchange_type_local_random": "Exchanges of type x-local-random",
    "stream_filtering": "Consumers of a stream can filter it",
    "stream_queue": "Queues of type stream",
    "stream_single_active_consumer": "A single active consumer of a stream",
    "user_limits": "Limits on a user's connections and channels",
    "virtual_host_metadata": "Descriptions and tags of virtual hosts",
}
# These change only RabbitMQ's internals. Set-up scripts enable them, so that is no error.
_INTERNAL_FLAGS = (
    "classic_mirrored_queue_version", "classic_queue_type_delivery_support",
    "delete_ra_cluster_mqtt_node", "direct_exchange_routing_v2", "feature_flags_v2", "khepri_db",
    "listener_records_in_ets", "message_containers", "message_containers_deaths_v2",
    "rabbit_mqtt_qos0_queue", "rabbitmq_4.0.0", "rabbitmq_4.1.0", "rabbitmq_4.2.0",
    "rabbitmq_4.3.0", "restart_streams", "stream_sac_coordinator_unblock_group",
    "stream_update_config_command", "tie_binding_to_dest_with_keep_while_cond",
    "topic_binding_projection_v4", "topic_binding_projection_v5", "track_qq_members_uids",
    "tracking_records_in_ets",
)  # fmt: skip
_DEPRECATED = {
    "classic_queue_mirroring": "Policies with ha-mode. RabbitMQ 4.3 has removed them",
    "global_qos": "A prefetch for a whole channel. RabbitMQ 4.3 denies it by default",
    "management_metrics_collection": "Statistics in the HTTP API. RabbitMQ 4.3 still permits them",
    "queue_master_locator": "The key queue-master-locator. RabbitMQ 4.3 denies it by default",
    "transient_nonexcl_queues": (
        "Queues that are neither durable nor exclusive. RabbitMQ 4.3 denies them by default"
    ),
}

routes = Routes(tag="node")


class FeatureFlag(Struct):
    name: str
    desc: str
    doc_url: str = ""
    state: str = "enabled"
    stability: str = "stable"
    require_level: str = "hard"  # It cannot be turned off.
    experiment_level: str = "supported"
    callbacks: tuple[str, ...] = ()
    provided_by: str = "leveret"


class DeprecatedFeature(Struct):
    """A feature that RabbitMQ has deprecated. The phase and the state are Leveret's own."""

    name: str
    desc: str
    doc_url: str = ""
    state: str = "permitted"
    deprecation_phase: str = "permitted_by_default"
    provided_by: str = "leveret"


@routes.add("GET /api/feature-flags", Right.MANAGEMENT)
async def list_feature_flags(call: Call) -> Listing[FeatureFlag]:
    """List the RabbitMQ feature flags that apply here. They are always enabled."""
    return listed(FeatureFlag(name, description) for name, description in _FLAGS.items())


@routes.add("PUT /api/feature-flags/{name}/enable", Right.ADMINISTRATOR)
async def enable_feature_flag(call: Call) -> None:
    """Do nothing for a listed flag or one of RabbitMQ's internals, and refuse any other."""
    if call.path["name"] not in (*_FLAGS, *_INTERNAL_FLAGS):
        raise bad_request("unsupported")


@routes.add("GET /api/deprecated-features", Right.MANAGEMENT)
async def list_deprecated_features(call: Call) -> Listing[DeprecatedFeature]:
    """List the features that RabbitMQ has deprecated and Leveret still has."""
    return listed(DeprecatedFeature(*feature) for feature in _DEPRECATED.items())


@routes.add("GET /api/deprecated-features/used", Right.MANAGEMENT)
async def list_used_deprecated_features(call: Call) -> Listing[DeprecatedFeature]:
    """List the deprecated features that a policy, a queue or an open channel uses now."""
    used = await _used_in(call, call.monitored_vhosts())
    for features in (await call.gather(list[DeprecatedFeature])).values():
        used.update(feature.name for feature in features)
    return listed(DeprecatedFeature(*pair) for pair in _DEPRECATED.items() if pair[0] in used)


async def _used_in(call: Call, vhosts: list[VirtualHost]) -> set[str]:
    """Return the deprecated features that the definitions, or this node's channels, use."""
    keys: set[str] = set()
    clients: list[Client] = []
    async for vhost in call.slicer.iterate(vhosts):
        keys.update(*[policy.record.definition for policy in vhost.policies.by_name.values()])
        clients += call.broker.connections.of_vhost(vhost)
    total = call.slicer.total
    uses = {
        "classic_queue_mirroring": "ha-mode" in keys,
        "global_qos": await total(sessions_of(clients), lambda session: session.shared_prefetch),
        "queue_master_locator": "queue-master-locator" in keys
        or await total(queues_in(vhosts), _has_master_locator),
        "transient_nonexcl_queues": await total(queues_in(vhosts), _is_transient_and_shared),
    }
    return {name for name, is_used in uses.items() if is_used}


def _has_master_locator(queue: Queue) -> bool:
    return "x-queue-master-locator" in split_table(queue.arguments)


def _is_transient_and_shared(queue: Queue) -> bool:
    """Whether a queue is transient and not exclusive. Those of STOMP subscriptions are exempt."""
    return not queue.durable and queue.exclusive_owner is None and not is_stomp_subscription(queue)
