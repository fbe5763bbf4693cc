"""Verbs for permissions and topic permissions."""

from leveret.cli.ctl.dry_run import DRY_RUN
from leveret.cli.ctl.verb import Invocation, Listing, Verb, deleting, putting
from leveret.cli.errors import ExitStatus

_PERMISSIONS = "permissions/{vhost}/{username}"
_TOPICS = "topic-permissions/{vhost}/{username}"
_ALREADY_CLEAR = ("", ExitStatus.OK)


def _clear_topics(call: Invocation) -> None:
    call.delete(_TOPICS if call["exchange"] is None else _TOPICS + "/{exchange}")


def _set_globally(call: Invocation) -> None:
    rights = {right: call[right] for right in ("configure", "write", "read")}
    for vhost in call.get("vhosts?columns=name"):
        call.put(_PERMISSIONS, rights, vhost=vhost["name"])


VERBS = [
    Verb(
        "set_permissions username configure write read",
        "Set the three patterns of a user in a virtual host",
        'Setting permissions for user "{username}" in vhost "{vhost}" ...',
        putting(_PERMISSIONS, "configure", "write", "read"),
    ),
    Verb(
        "set_permissions_globally username configure write read",
        "Set them in every virtual host that exists now",
        'Setting permissions for user "{username}" in all virtual hosts ...',
        _set_globally,
    ),
    Verb(
        "clear_permissions username",
        "Shut a user out of a virtual host",
        'Clearing permissions for user "{username}" in vhost "{vhost}" ...',
        deleting(_PERMISSIONS),
        DRY_RUN,
        if_not_found=_ALREADY_CLEAR,
    ),
    Verb(
        "list_permissions",
        "List the permissions in a virtual host",
        'Listing permissions for vhost "{vhost}" ...',
        Listing("vhosts/{vhost}/permissions", "user configure write read"),
    ),
    Verb(
        "list_user_permissions username",
        "List a user's permissions",
        'Listing permissions for user "{username}" ...',
        Listing("users/{username}/permissions", "vhost configure write read"),
    ),
    Verb(
        "set_topic_permissions username exchange write read",
        "Limit the routing keys of a user on a topic exchange",
        'Setting topic permissions on "{exchange}" for user "{username}" in vhost "{vhost}" ...',
        putting(_TOPICS, "exchange", "write", "read"),
    ),
    Verb(
        "clear_topic_permissions username [exchange]",
        "Lift a user's limits on routing keys",
        'Clearing topic permissions for user "{username}" in vhost "{vhost}" ...',
        _clear_topics,
        if_not_found=_ALREADY_CLEAR,
    ),
    Verb(
        "list_topic_permissions",
        "List the topic permissions in a virtual host",
        'Listing topic permissions for vhost "{vhost}" ...',
        Listing("vhosts/{vhost}/topic-permissions", "user exchange write read"),
    ),
    Verb(
        "list_user_topic_permissions username",
        "List a user's topic permissions",
        'Listing topic permissions for user "{username}" ...',
        Listing(
            "users/{username}/topic-permissions",
            "vhost exchange write read",
            has_headers=False,  # rabbitmqctl prints none here.
        ),
    ),
]
