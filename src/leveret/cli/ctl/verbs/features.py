"""Verbs for feature flags and for what RabbitMQ has deprecated."""

from functools import partial

from leveret.cli.ctl.output import Table, Value, message
from leveret.cli.ctl.verb import Invocation, Item, Listing, Verb
from leveret.cli.ctl.verbs.policies import policy_table
from leveret.cli.errors import CommandError

_COLLECTIONS = ("policies", "operator-policies")
_MIRRORING_PREFIX = "ha-"


def _enable(call: Invocation) -> None:
    names = [call["name"]]
    if names == ["all"]:
        names = [flag["name"] for flag in call.get("feature-flags") if flag["state"] == "disabled"]
    for name in names:
        call.put("feature-flags/{name}/enable", {}, name=name)


def _list_deprecated(call: Invocation) -> Table:
    path = "deprecated-features/used" if call["used"] else "deprecated-features"
    return Listing(path, "name deprecation_phase state", "desc doc_url provided_by")(call)


def _check_unused(call: Invocation) -> Value:
    if used := [feature["name"] for feature in call.get("deprecated-features/used")]:
        raise CommandError(f"Deprecated features in use: {', '.join(used)}")
    return message("Cluster reported no deprecated features in use")


def _mirroring(call: Invocation, collection: str) -> list[Item]:
    return [policy for policy in call.get(collection) if "ha-mode" in policy["definition"]]


def _list_mirroring(collection: str, call: Invocation) -> Table:
    return policy_table(_mirroring(call, collection))


def _check_no_mirroring(call: Invocation) -> Value:
    if names := [policy["name"] for kind in _COLLECTIONS for policy in _mirroring(call, kind)]:
        raise CommandError(f"These policies mirror classic queues: {', '.join(names)}")
    return message("Cluster reported no policies that enable classic queue mirroring")


def _remove_mirroring(call: Invocation) -> None:
    """Remove the `ha-` keys from every policy, and delete a policy that has no others."""
    for collection in _COLLECTIONS:
        for policy in _mirroring(call, collection):
            path = call.path(
                collection + "/{vhost}/{name}", vhost=policy["vhost"], name=policy["name"]
            )
            keys = policy["definition"].items()
            if rest := {key: value for key, value in keys if not key.startswith(_MIRRORING_PREFIX)}:
                call.change("PUT", path, policy | {"definition": rest})
            else:
                call.change("DELETE", path)


VERBS = [
    Verb(
        "list_feature_flags [column...]",
        "List feature flags",
        "Listing feature flags ...",
        Listing(
            "feature-flags",
            "name state",
            "desc doc_url experiment_level provided_by require_level stability",
        ),
    ),
    Verb(
        "enable_feature_flag name",
        "Enable a feature flag, or 'all'. Leveret's are always enabled",
        'Enabling feature flag "{name}" ...',
        _enable,
        {"opt_in": False, "experimental": False},
    ),
    Verb(
        "list_deprecated_features [column...]",
        "List the features that RabbitMQ has deprecated, or those in use",
        "Listing deprecated features ...",
        _list_deprecated,
        {"used": False},
    ),
    Verb(
        "check_if_any_deprecated_features_are_used",
        "Fail if a feature that RabbitMQ has deprecated is in use",
        "Checking if any deprecated features are used ...",
        _check_unused,
    ),
    Verb(
        "list_policies_with_classic_queue_mirroring",
        "List the policies that have ha-mode",
        "Listing policies with classic queue mirroring ...",
        partial(_list_mirroring, "policies"),
    ),
    Verb(
        "list_operator_policies_with_classic_queue_mirroring",
        "List the operator policies that have ha-mode",
        "Listing operator policies with classic queue mirroring ...",
        partial(_list_mirroring, "operator-policies"),
    ),
    Verb(
        "check_if_cluster_has_classic_queue_mirroring_policy",
        "Fail if a policy has ha-mode",
        "Checking if cluster has any classic queue mirroring policy ...",
        _check_no_mirroring,
    ),
    Verb(
        "remove_classic_queue_mirroring_from_policies",
        "Stop mirroring: remove the ha- keys from all policies",
        "Removing the keys that mirror classic queues from all policies ...",
        _remove_mirroring,
    ),
]
