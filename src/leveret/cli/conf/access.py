"""Translates the keys that decide who may log in. One that cannot be kept is an error."""

import re
from collections import defaultdict

from leveret.cli.conf.draft import Draft
from leveret.cli.conf.reader import RabbitConf
from leveret.cli.conf.values import boolean, one_of, unquoted
from leveret.cli.errors import CommandError

_LOCAL_IMPORTS = (
    None, "local_filesystem", "local", "rabbit_definitions_import_local_filesystem",
    "rabbitmq_definitions_import_local_filesystem",
)  # fmt: skip
_TAGGED = re.compile(r"\w+:.", re.ASCII | re.DOTALL)  # RabbitMQ 4 decrypts it, whatever the tag.

# Keys that Leveret could not honour if they are true, with what would happen.
_SWITCHES = {
    "*proxy_protocol": "Leveret has no PROXY protocol, so clients would pass for the proxy",
    "definitions.skip_if_unchanged": "each start would bring back deleted users and old passwords",
    "management.disable_basic_auth": "the HTTP API would take passwords",
    "management.restrictions.*.disabled": "the HTTP API would allow those changes",
    "prometheus.authentication.enabled": "/metrics would show its totals without a login",
}


def translate_access(draft: Draft) -> None:
    source = draft.conf
    for prefix in ("auth_backends.", "http_dispatch.auth_backends."):
        _require_internal_backend(source, prefix)
    _require_passwords(source)
    for pattern, reason in _SWITCHES.items():
        for key in source.matching(pattern):
            if source.take(key, boolean):
                raise source.refusal(key, reason)
    _definitions(draft)
    draft.set("default_vhost", _literal(draft, "default_vhost"), "default_vhost")
    if draft.has("definitions"):
        for pattern in ("default_user", "default_pass", "default_user_tags.*", "default_perm*"):
            draft.leave_out(pattern, "with definitions to load, RabbitMQ makes no default user")
    else:
        _default_user(draft)
    _loopback_users(draft)
    _anonymous_logins(draft)
    _topic_exchanges(draft)
    _origins(draft)
    has_remote_users = draft.has("default_user", "definitions")
    if has_remote_users or draft.settings.get("guest_loopback_only") is False:
        for key in source.unmatched_includes:
            raise source.refusal(key, "no such file is here, and it may narrow who gets in")


def _require_internal_backend(source: RabbitConf, prefix: str) -> None:
    """Refuse backends under which RabbitMQ would not let its own users in as they are.

    Backends are tried in turn, so others beside the internal one only add users.
    """
    backends: dict[str, list[str]] = defaultdict(list)  # The keys of each, by its number.
    for key in source.matching(f"{prefix}*"):
        backends[key.removeprefix(prefix).partition(".")[0]].append(key)
    has_internal = False
    for keys in backends.values():
        foreign = [key for key in keys if not _is_internal(source, key)]
        if not foreign:
            has_internal = True
            source.used.update(keys)
        elif any(key.endswith(".authn") for key in keys if key not in foreign):
            raise source.refusal(foreign[0], "users would get their permissions from Leveret")
    if backends and not has_internal:
        keys = source.matching(f"{prefix}*")
        raise source.refusal(
            next(key for key in keys if not _is_internal(source, key)),
            "RabbitMQ asks another backend, where Leveret would let in its own users",
        )


def _is_internal(source: RabbitConf, key: str) -> bool:
    def backend(key: str) -> str:
        return (source.peek(key, unquoted) or "").removeprefix("rabbit_auth_backend_")

    cached = source.matching("auth_cache.cached_backend*") if backend(key) == "cache" else []
    return all(backend(each) == "internal" for each in cached or [key])


def _require_passwords(source: RabbitConf) -> None:
    keys = {key: source.peek(key, unquoted) for key in source.matching("auth_mechanisms.*")}
    if keys and not {"PLAIN", "AMQPLAIN"} & set(keys.values()):
        raise source.refusal(next(iter(keys)), "Leveret would take passwords too")
    source.used.update(key for key in keys if keys[key] in ("PLAIN", "AMQPLAIN"))


def _definitions(draft: Draft) -> None:
    source, key = draft.conf, "definitions.import_backend"
    if source.take(key, unquoted) not in _LOCAL_IMPORTS:
        raise source.refusal(key, "Leveret loads only local files, and would create guest instead")
    keys = source.matching(
        "load_definitions", "definitions.local.path", "management.load_definitions"
    )
    for key in keys:
        path = source.take(key, unquoted)
        if draft.settings.get("definitions", path) != path:
            raise source.refusal(key, f"Leveret loads one path, and {keys[0]} names another")
        draft.set("definitions", path, key)
    if not keys and (key := source.first("definitions.*")):
        raise source.refusal(key, "no local file is named, and Leveret would create guest instead")


def _default_user(draft: Draft) -> None:
    source = draft.conf
    for name in ("default_user", "default_pass"):
        draft.set(name, _literal(draft, name), name)
    if _TAGGED.match(str(draft.settings.get("default_pass", ""))):
        raise CommandError(
            f"{source.entries['default_pass'].place}: default_pass has the form tag:text, which "
            "RabbitMQ 4 takes to be encrypted; write another there, and change it in the result"
        )
    if draft.has("default_user") and not draft.has("default_pass"):
        draft.settings["default_pass"] = "guest"
        draft.notes.append('default_pass is "guest", as in RabbitMQ. Choose another.')
    own = f"default_users.{draft.settings.get('default_user', 'guest')}."
    if key := next((key for key in source.entries if key.startswith(own)), None):
        raise source.refusal(key, "Leveret's first user has default_pass and every permission")
    tags = source.matching("default_user_tags.*")
    if tags and not source.take("default_user_tags.administrator", boolean):
        raise source.refusal(tags[0], "Leveret's first user is an administrator")
    for key in source.matching("default_permissions.*"):
        if source.take(key, str) not in (".*", "^.*", "^.*$", ".*$"):
            raise source.refusal(key, "Leveret's first user has every permission")


def _literal(draft: Draft, key: str) -> str | None:
    """Take a value as it is written, with a note if its quotes may surprise."""
    text = draft.conf.take(key, str)
    if text is not None and unquoted(text) != text:
        draft.notes.append(f"The double quotes are part of {key}, as in RabbitMQ.")
    elif text is not None and draft.conf.entries[key].was_quoted:
        draft.notes.append(f"The quotes around {key} are dropped; RabbitMQ 3.10 kept them.")
    return text


def _loopback_users(draft: Draft) -> None:
    source = draft.conf
    is_off = source.take("loopback_users", one_of("none"))
    for key in source.matching("loopback_users.*"):
        is_confined = source.take(key, boolean)
        if key == "loopback_users.guest":
            draft.set("guest_loopback_only", is_confined, key)
        elif is_confined and not is_off:
            raise source.refusal(key, "only guest can be confined to loopback")
    if is_off:
        draft.settings["guest_loopback_only"] = False
    has_guest = not draft.has("definitions") and all(
        draft.settings.get(name, "guest") == "guest" for name in ("default_user", "default_pass")
    )
    if has_guest and draft.settings.get("guest_loopback_only") is False:
        draft.notes.append(
            "guest/guest may log in from anywhere, as in RabbitMQ. Set default_pass."
        )


def _anonymous_logins(draft: Draft) -> None:
    """Turn anonymous logins off unless they are as guest, the only kind that Leveret has."""
    source = draft.conf
    keys = source.matching(
        "anonymous_login_*", "mqtt.default_user", "mqtt.default_pass",
        "stomp.default_user", "stomp.default_pass",
    )  # fmt: skip
    # As written, since a password may be encrypted.
    values = {source.entries[key].value for key in keys}
    if values <= {"guest", "none"}:
        source.used.update(keys)
    draft.reasons |= dict.fromkeys(keys, "an anonymous client can only be guest, so none gets in")
    if source.take("mqtt.allow_anonymous", boolean) is False or values - {"guest"}:
        draft.settings["anonymous_login"] = False


def _topic_exchanges(draft: Draft) -> None:
    source = draft.conf
    for name, key in (("mqtt", "mqtt.exchange"), ("stomp", "stomp.default_topic_exchange")):
        if source.peek(key, unquoted) == "amq.topic":
            source.used.add(key)
        elif key in source.entries and any(name in setting for setting in draft.settings):
            raise source.refusal(
                key, "Leveret uses amq.topic, where that exchange's topic permissions do not hold"
            )


def _origins(draft: Draft) -> None:
    """Set `websocket_origins` to the origins that both MQTT and STOMP allow."""
    source, lists = draft.conf, []
    for plugin in ("web_mqtt", "web_stomp"):
        if keys := source.matching(f"{plugin}.allow_origins.*"):
            lists.append([source.take(key, unquoted) or "" for key in keys])
    origins = {origin for each in lists for origin in each}
    shared = [one for one in sorted(origins) if all(one in each or "*" in each for each in lists)]
    if shared:
        draft.set("websocket_origins", shared, source.first("web_*.allow_origins.*"))
    if len(shared) < len(origins):
        draft.notes.append("websocket_origins has only the origins that both protocols allow.")
