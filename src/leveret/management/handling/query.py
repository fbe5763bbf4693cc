"""Says which query parameters a route takes, and refuses others that would mislead if ignored.

An ignored filter returns more than was asked for, and an ignored guard deletes what it should have
kept. So a GET refuses what looks like a filter, and any other method all that it does not know.
"""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, get_args, get_origin

import msgspec

from leveret.management.errors import ApiError, bad_request
from leveret.management.handling.listing import Listing
from leveret.management.http.routing import DRY_RUN_PREFIX, Route, WriteResult
from leveret.management.statistics.history import Details

_LIST = ("page", "page_size", "name", "use_regex", "search", "sort", "sort_reverse")
_SPANS = ("msg_rates", "lengths", "data_rates", "node_stats")
_RATES = ("disable_stats", *[f"{span}_{end}" for span in _SPANS for end in ("age", "incr")])

_CACHE_BUSTERS = (
    "cache", "cachebust", "cachebuster", "cb", "nocache", "nonce", "r", "rand", "random", "rnd",
    "t", "time", "timestamp", "ts", "v",
)  # fmt: skip
_NO_LETTERS = re.compile(r"[\d_.]*")  # Such as jQuery's `_`, or a bare time.
# These choose no object, and RabbitMQ's tools add some of them to every request.
_ON_ANY_ROUTE = (
    "names", "scope", "unknown", "auth", "access_token", "timeout", "columns", "sort",
    "sort_reverse", "enable_queue_totals", *_RATES,
)  # fmt: skip
# RabbitMQ reads these on some routes, and its tools send them to others too.
_ON_ANY_GET = ("page", "page_size", "pagination", "name", "use_regex", "memory", "binary")

# Words by which other APIs filter, under the parameter that does it here.
_SYNONYMS = {
    "search": ("q", "query", "filter", "filters", "where", "contains", "like", "keyword"),
    "name": ("match", "prefix", "pattern", "regex", "regexp"),
    "page_size": ("limit", "max", "size", "count", "top", "per_page"),
    "page": ("offset", "skip", "cursor"),
    "sort": ("order", "order_by", "sort_by"),
    "columns": ("fields", "select"),
}
_FILTER_WORDS = (
    *_SYNONYMS, "vhost", "virtual_host", "node", "user", "username", "queue", "exchange", "family",
    "type", "kind", "state", "status", "tag", "only", "include", "exclude", "since", "until",
    "before", "after", "from", "to", "min", "has", "needs_attention", "explicit",
)  # fmt: skip
_SIMILARITY = 0.75  # Two swapped letters in a word of four.
_UNKNOWN_MAX = 16
_NAME_LENGTH_MAX = 64


def parameters_of(route: Route) -> list[str]:
    """Return the parameters that a route declares, and those that its answer's type implies."""
    answer, names = route.answer_type(), list(route.query)
    if takes_at_most(route):
        names.append("at_most")
    if get_origin(answer) is Listing:
        names += _LIST
        answer = get_args(answer)[0]
    if route.method == "GET" and _is_struct(answer):
        names += ["columns", *(_RATES if Details in structs_in([answer]) else ())]
    return list(dict.fromkeys(names))


def takes_at_most(route: Route) -> bool:
    """Whether a route takes `at_most`, and then answers with its impact in place of 201 or 204."""
    is_plain = {WriteResult, type(None)} & set(get_args(route.answer_type()))
    return route.has_dry_run and not route.is_dry_run() and bool(is_plain)


def structs_in(shapes: list[Any]) -> set[type[msgspec.Struct]]:
    """Return every struct that these types contain, at any depth."""
    found: set[type[msgspec.Struct]] = set()
    unvisited = list(shapes)
    while unvisited:
        shape = unvisited.pop()
        unvisited += get_args(shape)
        if _is_struct(shape) and shape not in found:
            found.add(shape)
            unvisited += [field.type for field in msgspec.structs.fields(shape)]
    return found


def require_known_parameters(route: Route, given: Iterable[str]) -> None:
    """Refuse with 400 a parameter that the route would ignore, unless that is harmless."""
    unknown = [name for name in dict.fromkeys(given) if not _is_accepted(route, name)]
    if not unknown or not route.checks_query:
        return
    known = parameters_of(route)
    for index, name in enumerate(unknown):
        words = _snake_case(name[:_NAME_LENGTH_MAX])
        if route.method != "GET" or index >= _UNKNOWN_MAX or _is_filter(route, words, known):
            raise _refusal(route, name[:_NAME_LENGTH_MAX], known)


def _is_accepted(route: Route, name: str) -> bool:
    if name in route.query or name in _ON_ANY_ROUTE or _NO_LETTERS.fullmatch(name):
        return True
    if f"{name.partition('.')[0]}.NAME" in route.query:  # As in `header.tenant`.
        return True
    if route.method == "GET" and name in _ON_ANY_GET:
        return "before" not in route.query  # Such a route pages and matches in its own way.
    if name == "search":
        return get_origin(route.answer_type()) is Listing
    if name == "at_most":
        return route.has_dry_run
    is_cache_buster = _snake_case(name).replace("_", "") in _CACHE_BUSTERS
    return is_cache_buster and not _likely(name[:_NAME_LENGTH_MAX], route.query)


def _is_filter(route: Route, name: str, known: list[str]) -> bool:
    """Whether a name resembles a parameter, a field of the answer or a usual word for a filter."""
    fields = [
        field
        for struct in structs_in([route.answer_type()])
        for field in struct.__struct_encode_fields__
    ]
    synonyms = [word for words in _SYNONYMS.values() for word in words]
    suspects = [*known, *route.variables(), *fields, *_FILTER_WORDS, *synonyms, "scope"]
    parts = {name, *name.split("_")}  # As in `messages_gt` and `filter[state]`.
    return not parts.isdisjoint(suspects) or _likely(name, suspects) is not None


def _refusal(route: Route, name: str, known: list[str]) -> ApiError:
    words = _snake_case(name)
    meant = (own for own, synonyms in _SYNONYMS.items() if words in synonyms and own in known)
    likely = next(meant, None) or _likely(name, [*known, "scope"])
    if likely is not None:
        advice = f"did you mean {likely!r}?"
    elif words.replace("_", "") == "dryrun" and route.has_dry_run:
        advice = f"for a dry run, start the path with {DRY_RUN_PREFIX}"
    else:
        taken = [own for own in known if own not in _RATES]
        advice = f"this route takes {', '.join(taken) or 'none'}"
    error = bad_request(f"unknown query parameter {name!r}; {advice}")
    return error.because("unknown_parameter", name=name, likely=likely or "")


def _likely(name: str, candidates: Iterable[str]) -> str | None:
    by_words = {_snake_case(candidate): candidate for candidate in candidates}
    close = get_close_matches(_snake_case(name), by_words, 1, _SIMILARITY)
    return by_words[close[0]] if close else None


def _snake_case(name: str) -> str:
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


def _is_struct(shape: Any) -> bool:
    return isinstance(shape, type) and issubclass(shape, msgspec.Struct)
