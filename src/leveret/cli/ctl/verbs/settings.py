"""Verbs that change a node's settings while it runs."""

import math
from collections.abc import Callable
from typing import TypeVar

from leveret.cli.api import bad_request_exits_with
from leveret.cli.conf import values
from leveret.cli.ctl.output import Value
from leveret.cli.ctl.verb import Invocation, Verb
from leveret.cli.ctl.verbs.node import report
from leveret.cli.errors import CommandError, ExitStatus

_LEVELS = ["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency", "none"]

_T = TypeVar("_T")


def _reload(call: Invocation) -> Value:
    path = call.path("nodes/{node}/reload") + ("?reset=true" if call["reset"] else "")
    with bad_request_exits_with(ExitStatus.BAD_CONFIG):
        outcome = call.api.request_json("POST", path)
    sections = {
        "Changed": [
            "{name}: {old} -> {new}".format_map(change) if change["new"] else change["name"]
            for change in outcome["changed"]
        ],
        "Needs a restart": outcome["needs_restart"],
        "Certificates loaded": outcome["certificates"],
    }
    if outcome["overridden"]:
        sections["Still overridden (--reset ends that)"] = outcome["overridden"]
    return report(sections, outcome)


def _set_log_level(call: Invocation) -> None:
    if call["level"] not in _LEVELS:
        raise CommandError(f"the level must be one of {', '.join(_LEVELS)}")
    call.put("nodes/{node}/log-level", {"level": call["level"]})


def _set_disk_free_limit(call: Invocation) -> None:
    _put(call, "disk-free-limit", _threshold(call["limit"], call["value"], "absolute"))


def _set_memory_high_watermark(call: Invocation) -> None:
    threshold = _threshold(call["fraction"], call["value"], "relative")
    _put(call, "vm-memory-high-watermark", threshold)


def _threshold(first: str, second: str | None, default_form: str) -> dict[str, float]:
    """Parse a value, which may follow the word `absolute`, `relative` or `mem_relative`."""
    forms = {"absolute": "absolute", "relative": "relative", "mem_relative": "relative"}
    if (first in forms) != (second is not None):
        raise CommandError(
            "give one value, or absolute SIZE, or mem_relative FRACTION", ExitStatus.USAGE
        )
    form, text = forms.get(first, default_form), first if second is None else second
    return {form: _parsed(_size if form == "absolute" else _fraction, text)}


def _size(text: str) -> int:
    # Unlike rabbitmq.conf, rabbitmqctl takes these three letters for binary units.
    return values.size(f"{text}iB" if text.endswith(("k", "M", "G")) else text)


def _fraction(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError("must be a number such as 0.6; write a size as absolute 2GB")


def _parsed(parse: Callable[[str], _T], text: str) -> _T:
    try:
        return parse(text)
    except ValueError as error:
        raise CommandError(f"{text!r} {error}", ExitStatus.BAD_DATA) from None


def _put(call: Invocation, setting: str, body: object) -> None:
    with bad_request_exits_with(ExitStatus.BAD_DATA):
        call.put(f"nodes/{{node}}/{setting}", body)


VERBS = [
    Verb(
        "reload",
        "Read the settings and certificates again",
        "Reloading the settings of node {node} ...",
        _reload,
        {"reset": False},
        selects_node=True,
    ),
    Verb(
        "set_log_level level",
        "Log at debug, info, warning, error, critical or none",
        'Setting log level to "{level}" ...',
        _set_log_level,
        selects_node=True,
    ),
    Verb(
        "set_disk_free_limit limit [value]",
        "Set the disk alarm to a size, or to mem_relative FRACTION",
        "Setting disk free limit on {node} ...",
        _set_disk_free_limit,
        selects_node=True,
    ),
    Verb(
        "set_vm_memory_high_watermark fraction [value]",
        "Set the memory alarm to a fraction, or to absolute SIZE",
        "Setting memory threshold on {node} ...",
        _set_memory_high_watermark,
        selects_node=True,
    ),
]
