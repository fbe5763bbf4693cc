"""Verbs for the limits of users and of virtual hosts."""

from leveret.cli.ctl.output import Answer, Table, Value, json_text
from leveret.cli.ctl.verb import Invocation, Verb
from leveret.cli.errors import CommandError

_USER_LIMIT = "user-limits/{username}/{limit}"
_VHOST_LIMIT = "vhost-limits/{vhost}/{limit}"
_RATES = ("max-publishes-per-second", "max-bytes-per-second")
_USER_LIMITS = ("max-connections", "max-channels", *_RATES)
_VHOST_LIMITS = ("max-connections", "max-queues", *_RATES, "max-stored-bytes")


def _parse_limits(call: Invocation, known: tuple[str, ...]) -> dict[str, int]:
    """Parse and check all the limits first, since each then takes a request of its own."""
    limits = call.json("definition")
    if not isinstance(limits, dict) or not all(
        name in known and type(value) is int for name, value in limits.items()
    ):
        raise CommandError(f"the definition must give whole numbers for {' or '.join(known)}")
    return limits


def _current_limits(call: Invocation, template: str) -> dict[str, int]:
    return {name: value for item in call.get(template) for name, value in item["value"].items()}


def _set_for_user(call: Invocation) -> None:
    for name, value in _parse_limits(call, _USER_LIMITS).items():
        call.put(_USER_LIMIT, {"value": value}, limit=name)


def _clear_for_user(call: Invocation) -> None:
    if call["limit"] not in (*_USER_LIMITS, "all"):
        raise CommandError(f"the limit must be {', '.join(_USER_LIMITS)} or all")
    for name in call.get("users/{username}").get("limits") or {}:
        if call["limit"] in (name, "all"):
            call.delete(_USER_LIMIT, limit=name)


def _replace_for_vhost(call: Invocation, limits: dict[str, int]) -> None:
    dropped = _current_limits(call, "vhost-limits/{vhost}").keys() - limits.keys()
    for name, value in limits.items():
        call.put(_VHOST_LIMIT, {"value": value}, limit=name)
    for name in dropped:
        call.delete(_VHOST_LIMIT, limit=name)


def _list_all(call: Invocation, scope: str) -> Table:
    items = call.get(f"{scope}-limits")
    return Table(
        [scope, "limits"],
        [[item[scope], json_text(item["value"])] for item in items if item["value"]],
    )


def _list_for_user(call: Invocation) -> Answer:
    if call["global"]:
        return _list_all(call, "user")
    text = json_text(call.get("users/{user}").get("limits") or {})
    return Value(text, {"message": text})


def _list_for_vhost(call: Invocation) -> Answer:
    if call["global"]:
        return _list_all(call, "vhost")
    limits = _current_limits(call, "vhost-limits/{vhost}")
    text = json_text(limits)
    return Value(text, {"result": "ok", "value": text}) if limits else Table([], [])


VERBS = [
    Verb(
        "set_user_limits username definition",
        "Limit a user's connections, channels, or publishes and bytes a second",
        'Setting user limits to "{definition}" for user "{username}" ...',
        _set_for_user,
    ),
    Verb(
        "clear_user_limits username limit",
        "Remove one of a user's limits, or all",
        'Clearing "{limit}" limit for user "{username}" ...',
        _clear_for_user,
    ),
    Verb(
        "list_user_limits",
        "Show the limits of one user, or of all",
        'Listing limits for user "{user}" ...',
        _list_for_user,
        {"user": "guest", "global": False},
    ),
    Verb(
        "set_vhost_limits definition",
        "Replace a virtual host's limits on connections, queues, publishes and bytes",
        'Setting vhost limits to "{definition}" for vhost "{vhost}" ...',
        lambda call: _replace_for_vhost(call, _parse_limits(call, _VHOST_LIMITS)),
    ),
    Verb(
        "clear_vhost_limits",
        "Remove a virtual host's limits",
        'Clearing vhost "{vhost}" limits ...',
        lambda call: _replace_for_vhost(call, {}),
    ),
    Verb(
        "list_vhost_limits",
        "Show the limits of one virtual host, or of all",
        'Listing limits for vhost "{vhost}" ...',
        _list_for_vhost,
        {"global": False},
    ),
]
