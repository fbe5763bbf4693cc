"""Builds the OpenAPI description from the routes and the signatures of their handlers."""

import re
from typing import Any, get_args, get_origin

import msgspec

from leveret import __version__
from leveret.management.errors import Problem
from leveret.management.handling.listing import PAGE_SIZE_MAX, Listing, Page
from leveret.management.handling.query import parameters_of, structs_in, takes_at_most
from leveret.management.http.routing import JSON, Right, Route, Stream, Upload, WriteResult
from leveret.management.impact.report import AtMostExceeded, Impact
from leveret.management.json_codec import Table
from leveret.management.routes.operations.checks.answers import Healthy, Unhealthy

_SPANS = {
    "msg_rates": "message rates",
    "lengths": "queue lengths",
    "data_rates": "bytes sent and received",
    "node_stats": "the node's figures",
}
_PARAMETERS = {
    "page": ("integer", "Answer with this page, from 1, instead of an array."),
    "page_size": ("integer", f"100 by default, and at most {PAGE_SIZE_MAX}."),
    "name": ("string", "Only items whose name contains this, in any case."),
    "use_regex": ("boolean", "Take `name` as a regular expression."),
    "sort": ("string", "A field, with dots between nested names."),
    "sort_reverse": ("boolean", "Reverse the order."),
    "search": ("string", "Only items with this text, in any case, in a field that names them."),
    "needs_attention": ("boolean", "Only queues with a warning or an error in their diagnosis."),
    "explicit": ("boolean", "Leave out the bindings of the default exchange."),
    "exchange": ("string", "Only what leads to and from this exchange."),
    "queue": ("string", "Only what leads to and from this queue."),
    "columns": ("string", "Only these fields, separated by commas, though others are required."),
    "disable_stats": ("boolean", "Leave out rates, though they are required."),
    "enable_queue_totals": ("boolean", "With `disable_stats`, keep the three message counts."),
    "if-unused": ("boolean", "Refuse if it has consumers, or bindings from it."),
    "if-empty": ("boolean", "Refuse if it has ready messages."),
    "unknown": ("string", "With `null`, a figure that is not known is null, in place of 0."),
    "at_most": ("string", "The `at_most` of a dry run. Refuse with 409 if a total has grown."),
    "strict": ("boolean", "Refuse a file that is not meant for this scope, or has a misspelling."),
    "report": ("boolean", "Also say what became of the message in each queue."),
    "typed": ("boolean", "Add `typed_headers` and `typed_properties`."),
    "reset": ("boolean", "Also end the overrides of the log level and the alarms' thresholds."),
    "rights": ("boolean", "Add `may_unbind`."),
    "memory": ("boolean", "Add the field `memory`."),
    "offset": ("integer", "How many messages to pass over."),
    "count": ("integer", "How many messages to show; 10 by default."),
    "truncate": ("integer", "Cut each payload to this many bytes; 50,000 by default."),
    "encoding": ("string", "`auto` or `base64`."),
    "download": ("string", "Have a browser save the answer under this name."),
    "family": ("string", "A family of metrics. May be repeated."),
    "vhost": ("string", "Only this virtual host. May be repeated."),
    **{f"{n}_age": ("integer", f"Seconds of samples of {what}.") for n, what in _SPANS.items()},
    **{f"{n}_incr": ("integer", "Seconds between those samples.") for n in _SPANS},
}
_LIST_SHAPES: tuple[Any, ...] = (list, Page)


class _Schemas:
    """Collects the types that routes use.

    msgspec names all components in one pass, so each use gets an empty dict that is filled in last.
    """

    def __init__(self) -> None:
        self._uses: dict[Any, Table] = {}
        self._answers: list[Any] = []

    def of(self, shape: Any) -> Table:
        return self._uses.setdefault(shape, {})

    def of_answer(self, shape: Any) -> Table:
        self._answers.append(shape)
        return self.of(shape)

    def components(self) -> Table:
        template = "#/components/schemas/{name}"
        schemas, components = msgspec.json.schema_components(self._uses, ref_template=template)
        for use, schema in zip(self._uses.values(), schemas, strict=True):
            use.update(schema)
        # In an answer a field with a default is sent too, unless the default is to leave it out.
        for struct in structs_in(self._answers):
            if struct.__name__ in components:
                fields = msgspec.structs.fields(struct)
                sent = [field.encode_name for field in fields if field.default is not msgspec.UNSET]
                components[struct.__name__]["required"] = sent
        return components


def describe(routes: list[Route]) -> Table:
    schemas = _Schemas()
    paths: dict[str, Table] = {}
    for route in sorted(routes, key=lambda route: route.path):
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Leveret management API", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas.components(),
            "parameters": {
                name: {"name": name, "in": "query", "description": text, "schema": {"type": kind}}
                for name, (kind, text) in _PARAMETERS.items()
            },
            "securitySchemes": {
                name: {"type": "http", "scheme": name} for name in ("basic", "bearer")
            },
        },
    }


def _operation(route: Route, schemas: _Schemas) -> Table:
    operation: Table = {
        "operationId": re.sub(r"\W+", "_", f"{route.method.lower()} {route.path}").strip("_"),
        "summary": ("Only say what this would do: " if route.is_dry_run() else "")
        + route.summary(),
        "tags": [route.tag or route.handler.__module__.rpartition(".")[2]],
        "security": [{"basic": []}, {"bearer": []}, *([{}] if route.right is Right.ANYONE else [])],
        "x-user-tags": list(route.right.value),
        "parameters": [
            *[
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in route.variables()
            ],
            *map(_query_parameter, parameters_of(route)),
        ],
        "responses": _responses(route, schemas),
    }
    if route.body_type() is Upload:
        form = {"type": "object", "properties": {"file": {"contentMediaType": JSON}}}
        content = {JSON: {"schema": {"type": "object"}}, "multipart/form-data": {"schema": form}}
        operation["requestBody"] = {"content": content}
    elif route.body_type() is not None:
        operation["requestBody"] = {"content": {JSON: {"schema": schemas.of(route.body_type())}}}
    return operation


def _query_parameter(name: str) -> Table:
    if name in _PARAMETERS:
        return {"$ref": f"#/components/parameters/{name}"}
    return {"name": name, "in": "query", "schema": {"type": "string"}}  # A plugin's own.


def _responses(route: Route, schemas: _Schemas) -> Table:
    def with_json(description: str, schema: Table) -> Table:
        return {"description": description, "content": {JSON: {"schema": schema}}}

    answer = route.answer_type()
    responses = {"default": with_json("Refused", schemas.of_answer(Problem))}
    if route.has_dry_run:
        responses["200"] = with_json("What it removes", schemas.of_answer(Impact))
        if route.is_dry_run():
            return responses
        if takes_at_most(route) or "at_most" in route.query:
            responses["409"] = with_json("More than `at_most`", schemas.of_answer(AtMostExceeded))
        answer = next(kind for kind in get_args(answer) if kind is not Impact)
        answer = None if answer is type(None) else answer
    if answer is WriteResult:
        responses["201"] = {"description": "Created"}
    if answer in (WriteResult, None):
        responses["204"] = {"description": "Done"}
    elif route.media_type != JSON:
        responses["200"] = {"description": "OK", "content": {route.media_type: {}}}
    elif get_origin(answer) is Listing:
        item = get_args(answer)[0]
        either = [schemas.of_answer(shape[item]) for shape in _LIST_SHAPES]
        responses["200"] = with_json("An array, or with `page` a page", {"oneOf": either})
    else:
        shape = get_args(answer)[0] if get_origin(answer) is Stream else answer
        responses["200"] = with_json("OK", schemas.of_answer(shape))
    if answer is Healthy:
        responses["503"] = with_json("The check failed", schemas.of_answer(Unhealthy))
    return responses
