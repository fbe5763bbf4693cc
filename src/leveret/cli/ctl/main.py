"""Runs one verb, and turns any failure into one line and rabbitmqctl's exit status."""

import io
import os
import signal
import sys
from typing import Any, NoReturn

from leveret.cli.api import ApiError, open_api
from leveret.cli.ctl import output, parser
from leveret.cli.ctl.dry_run import DryRunEnded
from leveret.cli.ctl.verb import Invocation, Listing, Verb
from leveret.cli.ctl.verbs.node import require_node, selected_node
from leveret.cli.errors import CommandError, ExitStatus
from leveret.cli.text import compact_json, print_notice, printable
from leveret.client.errors import describe_os_error
from leveret.management.redaction import without_passwords

# With these verbs and an unknown virtual host, rabbitmqctl lists nothing and succeeds.
_LENIENT_LISTINGS = ("list_queues", "list_exchanges", "list_bindings", "list_consumers")


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    status: int = ExitStatus.OK
    try:
        _run(sys.argv[1:])
        print(end="", flush=True)  # Unlike `sys.stdout.flush`, this works if stdout is closed.
    except CommandError as error:
        print_notice(f"Error: {error}")
        status = error.status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        if not isinstance(error, BrokenPipeError):
            print_notice(f"Error: {describe_os_error(error)}")
            status = ExitStatus.UNAVAILABLE
    sys.exit(status)


def _run(words: list[str]) -> None:
    verb, values = parser.parse(words)
    if verb is None or values["help"]:
        print(parser.help_text(verb))
        return
    target = {name: values[name] for name in ("url", "ca_file", "data_dir", "config")}
    call = Invocation(open_api(**target, timeout_s=values["timeout"]), values)
    if verb.selects_node:
        values["node"] = selected_node(call)
    elif values["node"] and verb.banner:  # A verb with no banner needs no running broker.
        require_node(call, verb)
    is_for_people = values["formatter"] not in ("json", "csv") and values.get("file") != "-"
    if verb.banner and is_for_people and not values["quiet"] and not values.get("dry_run"):
        _print_banner(verb, values | {"where": call.api.description})
    try:
        answer = verb.run(call)
    except DryRunEnded as ended:
        answer = ended.answer
    except ApiError as error:
        answer = _explain_not_found(verb, call, error)
    except CommandError as error:
        if error.data is None or values["formatter"] != "json":
            raise
        print_notice(compact_json({"result": "error", "message": str(error), **error.data}))
        sys.exit(error.status)
    except (KeyError, TypeError, AttributeError) as error:
        raise CommandError(f"unexpected answer from {call.api.description}: {error!r}") from None
    with_headers = not (values["silent"] or values["no_table_headers"])
    for line in output.lines(answer, values["formatter"], with_headers=with_headers):
        print(line)


def _print_banner(verb: Verb, values: dict[str, Any]) -> None:
    shown = {
        name: printable(", ".join(value) if isinstance(value, list) else str(value))
        for name, value in values.items()
    }
    banner = verb.banner
    if values.get("global"):
        banner = banner.replace('user "{user}"', "all users")
        banner = banner.replace('vhost "{vhost}"', "all vhosts")
        banner = banner.replace("vhost {vhost}", "all vhosts")
    if values.get("streams"):
        banner = banner.replace("quorum queues", "streams")
    try:
        print(without_passwords(banner.format_map(shown)), flush=True)
    except BrokenPipeError:  # Nobody reads, but the work must still be done.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _explain_not_found(verb: Verb, call: Invocation, error: ApiError) -> output.Answer:
    """Find out what is missing, since the API says only "not found", and raise unless harmless."""
    if error.http_status not in (400, 404):
        raise error
    is_listing = verb.name.startswith("list_")
    user = call.values.get("username") or call.values.get("user")
    if user and verb.name != "add_user" and _is_absent(call, "users/{name}", user):
        status = ExitStatus.UNAVAILABLE if is_listing else ExitStatus.NO_USER
        raise CommandError(f'User "{user}" does not exist', status)
    needs_vhost = parser.is_within_vhost(verb) and verb.name != "add_vhost"
    if needs_vhost and _is_absent(call, "vhosts/{name}", call["vhost"]):
        problem = f"Virtual host '{call['vhost']}' does not exist"
        if isinstance(verb.run, Listing) and verb.name in _LENIENT_LISTINGS:
            print_notice(f"Warning: {problem}")
            return output.Table([], [])
        is_bad_data = is_listing or "vhost" in verb.arguments
        raise CommandError(problem, ExitStatus.BAD_DATA if is_bad_data else ExitStatus.UNAVAILABLE)
    if error.http_status != 404 or verb.if_not_found is None:
        raise error
    if verb.if_not_found[1] != ExitStatus.OK:
        raise CommandError(*verb.if_not_found)
    return None


def _is_absent(call: Invocation, template: str, name: str) -> bool:
    try:
        return call.api.find(call.path(template, name=name)) is None
    except ApiError:  # This user may not be allowed to look it up.
        return False
