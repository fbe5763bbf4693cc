"""What a survey asks of a component that runs parameters, such as shovels."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol, runtime_checkable

from leveret.broker.broker import Broker
from leveret.broker.records import ParameterRecord
from leveret.management.impact.survey import Survey


class Use(NamedTuple):
    """A queue or an exchange that a parameter reads from or writes to."""

    is_source: bool
    address: str  # Empty for this broker.
    vhost: str
    kind: str
    name: str


@runtime_checkable
class Surveyed(Protocol):
    """A component, such as the shovel plugin, that can say what its parameters affect."""

    def uses(self, record: ParameterRecord) -> list[Use]: ...

    async def survey_change(
        self, survey: Survey, current: ParameterRecord | None, new: ParameterRecord | None
    ) -> None:
        """Add what follows from setting, replacing or deleting that parameter."""


def component_of(broker: Broker, record: ParameterRecord) -> Surveyed | None:
    component = broker.parameters.components.get(record.component)
    return component if isinstance(component, Surveyed) else None


def uses_of(broker: Broker, record: ParameterRecord) -> list[Use]:
    component = component_of(broker, record)
    return [] if component is None else component.uses(record)


def all_uses(broker: Broker) -> Iterator[tuple[ParameterRecord, Use]]:
    for record in list(broker.parameters.by_key.values()):
        yield from ((record, use) for use in uses_of(broker, record))


def drains_another_vhost(broker: Broker, record: ParameterRecord, origin: str | None) -> bool:
    """Whether a shovel, copied from the virtual host `origin`, would take another's messages.

    It would if it reads from `origin` or from any other virtual host of this broker, or if a shovel
    of the same name in another virtual host reads from the same remote source.
    """
    sources = {use for use in uses_of(broker, record) if use.is_source}
    for use in sources:
        if use.vhost != record.vhost and (not use.address or use.vhost == origin):
            return True
    keys = (
        (vhost, record.component, record.name) for vhost in broker.vhosts.keys() - {record.vhost}
    )
    namesakes = filter(None, map(broker.parameters.by_key.get, keys))
    return any(
        use.address and use in sources for each in namesakes for use in uses_of(broker, each)
    )


async def survey_parameter(
    survey: Survey, key: tuple[str, str, str], new: ParameterRecord | None
) -> None:
    """Survey the setting of a parameter, or with None its deletion."""
    broker = survey.call.broker
    current = broker.parameters.by_key.get(key)
    record = new or current
    if record is not None and (component := component_of(broker, record)) is not None:
        await component.survey_change(survey, current, new)
