"""Verbs for users and their passwords."""

import getpass
import os
import sys

from leveret.cli.ctl.dry_run import DRY_RUN
from leveret.cli.ctl.output import Table, Value, message, word_list
from leveret.cli.ctl.verb import DerivedColumn, Invocation, Item, Listing, Verb, deleting
from leveret.cli.ctl.verbs.node import node_name
from leveret.cli.errors import CommandError, ExitStatus

_USER = "users/{username}"
_HASHING_PREFIX = "rabbit_password_hashing_"


def tags_in(tags: str | list[str] | None) -> list[str]:
    """Return tags as a list. RabbitMQ before 3.9 gives them as one string."""
    return [tag for tag in tags.split(",") if tag] if isinstance(tags, str) else tags or []


def _password(call: Invocation) -> str:
    """Return the password from the arguments, a prompt or standard input."""
    if call["password"] is not None:
        return str(call["password"])
    try:
        password = getpass.getpass() if sys.stdin.isatty() else sys.stdin.readline().rstrip("\r\n")
    except (EOFError, UnicodeDecodeError):
        password = ""
    if not password:
        raise CommandError("Password is not provided via argument or stdin", ExitStatus.BAD_DATA)
    return password


def _add(call: Invocation) -> Value | None:
    password = _password(call)
    if call.api.find(call.path(_USER)) is not None:
        raise CommandError(f'User "{call["username"]}" already exists', ExitStatus.EXISTS)
    if call["pre_hashed_password"]:
        secret = {"password_hash": password, "hashing_algorithm": "rabbit_password_hashing_sha256"}
    else:
        secret = {"password": password} if password else {"password_hash": ""}
    call.put(_USER, secret | {"tags": ""})
    if call["quiet"] or call["formatter"] == "json":
        return None
    return message(
        "Done. Don't forget to grant the user permissions to some virtual hosts! "
        "See 'leveretctl help set_permissions' to learn more."
    )


def _replace_secret(call: Invocation, secret: Item) -> None:
    call.put(_USER, secret | {"tags": ",".join(tags_in(call.get(_USER)["tags"]))})


def _change_password(call: Invocation) -> None:
    password = _password(call)
    _replace_secret(call, {"password": password} if password else {"password_hash": ""})


def _set_tags(call: Invocation) -> None:
    user = call.get(_USER)  # A PUT without the hash would clear the password.
    secret = {name: user[name] for name in ("password_hash", "hashing_algorithm")}
    call.put(_USER, secret | {"tags": ",".join(call["tag"])})


def _authenticate(call: Invocation) -> Value:
    """Check a password against the stored hash.

    A login to the API would not do, since that also needs a management tag.
    """
    from leveret.broker.access.passwords import require_valid_hash, verify_password
    from leveret.broker.errors import RefusalError

    password = os.fsencode(_password(call))
    if user := call.api.find(call.path(_USER)):
        algorithm, password_hash = user["hashing_algorithm"], user["password_hash"]
        try:
            require_valid_hash(algorithm, password_hash)
        except RefusalError as refusal:
            raise CommandError(refusal.detail) from None
        if verify_password(algorithm, password_hash, password):
            return message("Success")
    raise CommandError(
        f'failed to authenticate user "{call["username"]}": invalid credentials',
        ExitStatus.BAD_DATA,
    )


def _hash(call: Invocation) -> Value:
    from leveret.broker.access.passwords import hash_password

    digest = call["hashing_algorithm"].lower().removeprefix(_HASHING_PREFIX)
    if digest not in ("sha256", "sha512", "md5"):
        raise CommandError("--hashing-algorithm must be sha256, sha512 or md5", ExitStatus.USAGE)
    if not (password := _password(call)):
        raise CommandError("Password cannot be an empty string", ExitStatus.BAD_DATA)
    hashed = hash_password(_HASHING_PREFIX + digest, os.fsencode(password))
    return Value(hashed, {"result": "ok", "value": hashed})


def _attempts_path(call: Invocation) -> str:
    return call.path("auth/attempts/{name}", name=node_name(call))


def _list_attempts(call: Invocation) -> Table:
    columns = ["protocol", "auth_attempts", "auth_attempts_failed", "auth_attempts_succeeded"]
    path = _attempts_path(call)
    if call["by_source"]:
        path, columns = f"{path}/source", ["remote_address", "username", *columns]
    return Table(columns, [[row[name] for name in columns] for row in call.api.get(path)])


VERBS = [
    Verb(
        "add_user username [password]",
        "Add a user, who has no permissions yet",
        'Adding user "{username}" ...',
        _add,
        {"pre_hashed_password": False},
    ),
    Verb(
        "delete_user username",
        "Delete a user",
        'Deleting user "{username}" ...',
        deleting(_USER),
        DRY_RUN,
    ),
    Verb(
        "change_password username [password]",
        "Set a user's password",
        'Changing password for user "{username}" ...',
        _change_password,
    ),
    Verb(
        "clear_password username",
        "Stop a user from logging in with a password",
        'Clearing password for user "{username}" ...',
        lambda call: _replace_secret(call, {"password_hash": ""}),
    ),
    Verb(
        "authenticate_user username [password]",
        "Check a password",
        'Authenticating user "{username}" ...',
        _authenticate,
    ),
    Verb(
        "hash_password [password]",
        "Hash a password for a definitions file. It needs no broker",
        "",
        _hash,
        {"hashing_algorithm": "sha256"},
    ),
    Verb(
        "list_node_auth_attempt_stats",
        "Count a node's logins",
        "Listing authentication attempts for {where} ...",
        _list_attempts,
        {"by_source": False},
    ),
    Verb(
        "reset_node_auth_attempt_metrics",
        "Count a node's logins from zero again",
        "Resetting the counts of authentication attempts on {where} ...",
        lambda call: call.api.send("DELETE", _attempts_path(call)),
    ),
    Verb(
        "set_user_tags username [tag...]",
        "Replace a user's tags",
        'Setting tags for user "{username}" to [{tag}] ...',
        _set_tags,
    ),
    Verb(
        "list_users",
        "List users and their tags",
        "Listing users ...",
        Listing(
            "users",
            "user tags",
            derived={
                "user": DerivedColumn("name"),
                "tags": DerivedColumn("tags", lambda tags: word_list(tags_in(tags))),
            },
        ),
    ),
]
