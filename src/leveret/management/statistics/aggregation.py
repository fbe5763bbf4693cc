"""Adds up the statistics that the nodes of a cluster report for one object."""

from collections.abc import Iterable
from typing import Any, TypeVar

from msgspec import UNSET, Struct
from msgspec.structs import replace

from leveret.management.statistics.history import Details, Sample

_S = TypeVar("_S", bound=Struct)


def aggregate(total: _S, results: Iterable[_S], fields: Iterable[str]) -> _S:
    """Add other nodes' `fields` to this node's view of an object.

    At any depth, numbers are summed, lists are joined, and another node's string replaces ours.
    """
    for result in results:
        total = replace(
            total, **{name: _added(getattr(total, name), getattr(result, name)) for name in fields}
        )
    return total


def _added(left: Any, right: Any) -> Any:
    if left is None:  # An unknown statistic stays unknown.
        return None
    if isinstance(left, Details):
        return _added_details(left, right)
    if isinstance(left, Struct):
        return aggregate(left, [right], left.__struct_fields__)
    if isinstance(left, dict):
        return right | left | {key: _added(left[key], right[key]) for key in left if key in right}
    return right if isinstance(left, str) else left + right


def _added_details(left: Details, right: Details) -> Details:
    """Add two rates. Each node samples at its own times, so samples are paired by their age."""
    rate = round(left.rate + right.rate, 2)
    if left.samples is UNSET or right.samples is UNSET:
        return Details(rate)
    shorter, longer = sorted((left.samples, right.samples), key=len)
    samples = [
        Sample(sample.sample + shorter[min(age, len(shorter) - 1)].sample, sample.timestamp)
        for age, sample in enumerate(longer)
    ]
    average_rate = round((left.avg_rate or 0.0) + (right.avg_rate or 0.0), 2)
    return Details(rate, (left.avg or 0.0) + (right.avg or 0.0), average_rate, samples)
