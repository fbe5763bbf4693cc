"""Verbs that export and import definitions."""

import json
import sys
from pathlib import Path

from leveret.broker.errors import RefusalError
from leveret.cli.api import ApiError
from leveret.cli.ctl.dry_run import DRY_RUN
from leveret.cli.ctl.files import private_file
from leveret.cli.ctl.output import Value
from leveret.cli.ctl.verb import Invocation, Item, Verb, parse_json
from leveret.cli.ctl.verbs.portability import incompatibilities
from leveret.cli.errors import CommandError, ExitStatus
from leveret.cli.text import print_notice
from leveret.client.errors import describe_os_error
from leveret.management.definitions_file.syntax import to_strict_json

_RABBITMQ_HASHING = "rabbit_password_hashing_"


def _require_json(call: Invocation) -> None:
    if call["format"].lower() != "json":
        raise CommandError("the only --format is json", ExitStatus.USAGE)


def _export(call: Invocation) -> Value | None:
    _require_json(call)
    definitions = call.get("definitions")
    text = json.dumps(definitions, indent=2)
    if call["file"] != "-":
        try:
            with private_file(Path(call["file"])) as file:  # It holds password hashes.
                file.write(f"{text}\n".encode())
        except OSError as error:
            raise CommandError(
                f"cannot write {call['file']}: {describe_os_error(error)}", ExitStatus.BAD_DATA
            ) from None
    _warn_of_unportable_hashes(definitions.get("users", []))
    _warn_of_incompatibilities(definitions)
    return Value(text, definitions) if call["file"] == "-" else None


def _warn_of_unportable_hashes(users: list[Item]) -> None:
    names = [
        user["name"]
        for user in users
        if user.get("password_hash")
        and not (user.get("hashing_algorithm") or _RABBITMQ_HASHING).startswith(_RABBITMQ_HASHING)
    ]
    for name in names:
        print_notice(f'Warning: RabbitMQ cannot check the password hash of user "{name}".')
    if names:
        print_notice(
            'Leveret imports them as they are. For RabbitMQ, set password_hashing = "sha256", '
            "restart, run change_password for each of these users, and export again."
        )


def _warn_of_incompatibilities(definitions: Item) -> None:
    phrases = list(incompatibilities(definitions))
    for phrase in phrases:
        print_notice(f"Warning: RabbitMQ may refuse {phrase}.")
    if phrases:
        print_notice(
            "Leveret imports them as they are. For RabbitMQ, take these settings out of the file."
        )


def _import(call: Invocation) -> None:
    _require_json(call)
    name = call["file"]
    try:
        text = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        if not text:
            raise CommandError(f"{name} is empty", ExitStatus.BAD_DATA)
        definitions = parse_json(to_strict_json(text))
    except OSError as error:
        raise CommandError(
            f"cannot read {name}: {describe_os_error(error)}", ExitStatus.BAD_DATA
        ) from None
    except RefusalError as refusal:
        fault = refusal.detail.removeprefix("not_json: ")
        raise CommandError(f"{name} is not valid JSON: {fault}", ExitStatus.BAD_DATA) from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{name} is not valid JSON: {error}", ExitStatus.BAD_DATA) from None
    if not isinstance(definitions, dict):
        raise CommandError(f"{name} does not hold a JSON object", ExitStatus.BAD_DATA)
    # The export of a single virtual host does not name it.
    is_of_one_vhost = call["vhost_is_given"] and "vhosts" not in definitions
    path = call.path("definitions/{vhost}" if is_of_one_vhost else "definitions")
    # With `at_most`, even an empty one, the answer says what was left out.
    query = {"at_most": "", **({"strict": "true"} if is_of_one_vhost else {})}
    try:
        impact = call.change("POST", path, definitions, **query)
    except ApiError as error:
        lacks_vhost = (
            error.http_status == 400 and "vhost" in str(error).partition("definitions file")[0]
        )
        if not lacks_vhost or is_of_one_vhost or "vhosts" in definitions:
            raise
        raise CommandError(f"{error} (for the export of one virtual host, give -p)") from None
    for omission in impact["imported"]["left_out"] if impact else ():
        if omission["severity"] == "warning":
            print_notice(f"Warning: {omission['sentence']}")


VERBS = [
    Verb(
        "export_definitions file",
        "Write users, virtual hosts, policies and topology as JSON; - is standard output",
        'Exporting definitions in JSON to a file at "{file}" ...',
        _export,
        {"format": "json"},
    ),
    Verb(
        "import_definitions file",
        "Add what a definitions file holds; - is standard input",
        'Importing definitions in JSON from a file at "{file}" ...',
        _import,
        # --skip-if-unchanged is ignored, since a repeated import changes nothing anyway.
        {"format": "json", "skip_if_unchanged": False, **DRY_RUN},
    ),
]
