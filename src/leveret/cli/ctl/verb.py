"""Defines a verb, and the building blocks that most verbs are made of."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from leveret.cli.api import Api, api_path
from leveret.cli.ctl.dry_run import DryRunEnded
from leveret.cli.ctl.output import Answer, Table
from leveret.cli.errors import CommandError, ExitStatus

Item = dict[str, Any]  # One object from the HTTP API.


def parse_json(text: str | bytes) -> Any:
    """Parse strict JSON, which has no NaN or Infinity."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a number")

    return json.loads(text, parse_constant=refuse)


@dataclass(frozen=True)
class Invocation:
    """One run of a verb: its arguments and options, and the API to use.

    A `template` is an API path whose {fields} are filled from those arguments and options.
    """

    api: Api
    values: dict[str, Any]  # Arguments and options by name. Those not given are None.

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def path(self, template: str, **names: str) -> str:
        return api_path(template, self.values | names)

    def get(self, template: str) -> Any:
        return self.api.get(self.path(template))

    def put(self, template: str, body: object, **names: str) -> None:
        self.change("PUT", self.path(template, **names), body)

    def delete(self, template: str, **names: str) -> None:
        self.change("DELETE", self.path(template, **names))

    def change(self, method: str, path: str, body: object = None, **query: str) -> Any:
        """Send a request as `--dry-run` and `--at-most` ask, and return its answer, if any."""
        if self.values.get("at_most") is not None:
            query["at_most"] = self["at_most"]
        path += f"?{urlencode(query)}" if query else ""
        if self.values.get("dry_run"):
            raise DryRunEnded(self.api.request_json(method, f"dry-run/{path}", body))
        with self.api.stream(method, path, body) as response:
            text = response.read()
        return parse_json(text) if text and "at_most" in query else None

    def json(self, name: str) -> Any:
        try:
            return parse_json(self[name])
        except ValueError as error:
            raise CommandError(f"the {name} is not valid JSON: {error}") from None

    def number(self, name: str) -> int:
        try:
            return int(self[name])
        except ValueError:
            option = name.replace("_", "-")
            raise CommandError(f"--{option} must be a whole number", ExitStatus.USAGE) from None

    def positive(self, name: str, status: ExitStatus = ExitStatus.USAGE) -> int:
        text = self[name]
        if not (text.isascii() and text.isdigit() and len(text) <= 15 and int(text)):
            raise CommandError(f"the {name} must be a positive integer", status)
        return int(text)


@dataclass(frozen=True)
class Verb:
    """One subcommand of `leveretctl`.

    `usage` is the name, followed by `required`, `[optional]` and `[repeated...]` arguments.
    `options` has the default of each option, which is False for a flag. A verb that works within a
    virtual host has {vhost} in its `banner`. `if_not_found` is the outcome of a 404 that neither an
    unknown user nor an unknown virtual host explains.
    """

    usage: str
    summary: str
    banner: str
    run: Callable[[Invocation], Answer]
    options: Mapping[str, str | bool | None] = field(default_factory=dict)
    if_not_found: tuple[str, ExitStatus] | None = None
    timeout_s: float = 60.0
    selects_node: bool = False  # Then `-n` may name any node of the cluster, which becomes {node}.

    @property
    def name(self) -> str:
        return self.usage.split()[0]

    @property
    def arguments(self) -> list[str]:
        return self.usage.split()[1:]


def deleting(template: str) -> Callable[[Invocation], None]:
    """Make a verb's `run` that deletes the resource at `template`."""
    return lambda call: call.delete(template)


def putting(template: str, *fields: str) -> Callable[[Invocation], None]:
    """Make a verb's `run` that puts the named arguments to `template` as a JSON object."""
    return lambda call: call.put(template, {name: call[name] for name in fields})


@dataclass(frozen=True)
class DerivedColumn:
    """A column that is not simply the API's field of the same name."""

    source: str
    convert: Callable[[Any], object] = lambda value: value


@dataclass(frozen=True)
class Listing:
    """A verb's `run` that prints an API collection as a table.

    `default` names the columns that are shown unless others are asked for, and `others` names the
    rest. Both are separated by spaces.
    """

    template: str
    default: str
    others: str = ""
    derived: Mapping[str, DerivedColumn] = field(default_factory=dict)
    has_headers: bool = True
    # For each filtering option: a further field to fetch, and a test of which rows to keep.
    filters: Mapping[str, tuple[str, Callable[[Any], bool]]] = field(default_factory=dict)

    def choices(self) -> list[str]:
        return sorted(f"{self.default} {self.others}".split())

    def columns(self, info_items: list[str]) -> list[str]:
        """Return the columns that were asked for, or else the default ones."""
        asked = list(dict.fromkeys(" ".join(info_items).replace(",", " ").split()))
        if unknown := [name for name in asked if name not in self.choices()]:
            raise CommandError(
                f"info key(s) {', '.join(unknown)} are not supported; "
                f"choose from {', '.join(self.choices())}",
                ExitStatus.USAGE,
            )
        return asked or self.default.split()

    def items(self, call: Invocation, path: str) -> list[Item]:
        items: list[Item] = call.api.get(path)
        return items

    def __call__(self, call: Invocation) -> Table:
        is_verbose = call.values.get("verbose")
        columns = self.choices() if is_verbose else self.columns(call.values.get("column", []))
        readers = [self.derived.get(name) or DerivedColumn(name) for name in columns]
        path = call.path(self.template)
        filters = [row_filter for option, row_filter in self.filters.items() if call[option]]
        if self.others:  # These objects are large, and there may be very many.
            sources = [reader.source for reader in readers] + [source for source, _ in filters]
            path += "?columns=" + ",".join(dict.fromkeys(sources))
            path += "&unknown=null" if self.template.startswith("queues") else ""
            path += "&scope=node" if call.values.get("local") else ""
        rows = [
            # RabbitMQ writes an object that has none of the columns as [].
            [reader.convert((item or {}).get(reader.source)) for reader in readers]
            for item in self.items(call, path)
            if all(keeps(item.get(source)) for source, keeps in filters)
        ]
        return Table(columns, rows, self.has_headers)
