"""Adding up the shares that the nodes of a cluster have in one object's figures."""

from collections.abc import Iterable
from typing import Any, TypeVar

from msgspec import UNSET, Struct
from msgspec.structs import replace

from leveret.management.statistics.history import Details, Sample

_S = TypeVar("_S", bound=Struct)


def aggregate(own: _S, results: Iterable[_S], fields: Iterable[str]) -> _S:
    """In those fields numbers add up, at any depth, lists are joined, and a share's text wins."""
    for share in results:
        own = replace(
            own, **{name: _added(getattr(own, name), getattr(share, name)) for name in fields}
        )
    return own


def _added(one: Any, other: Any) -> Any:
    if one is None:  # It is not known.
        return None
    if isinstance(one, Details):
        return _added_details(one, other)
    if isinstance(one, Struct):
        return aggregate(one, [other], one.__struct_fields__)
    if isinstance(one, dict):
        return other | one | {key: _added(one[key], other[key]) for key in one if key in other}
    return other if isinstance(one, str) else one + other


def _added_details(one: Details, other: Details) -> Details:
    """Each node samples at times of its own, so samples are paired by their age."""
    rate = round(one.rate + other.rate, 2)
    if one.samples is UNSET or other.samples is UNSET:
        return Details(rate)
    shorter, longer = sorted((one.samples, other.samples), key=len)
    samples = [
        Sample(each.sample + shorter[min(age, len(shorter) - 1)].sample, each.timestamp)
        for age, each in enumerate(longer)
    ]
    average_rate = round((one.avg_rate or 0.0) + (other.avg_rate or 0.0), 2)
    return Details(rate, (one.avg or 0.0) + (other.avg or 0.0), average_rate, samples)
