"""Checks that a file is a definitions file, and suits the broker or virtual host it is sent to."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice

from msgspec import Raw

from leveret.broker.errors import precondition_failed
from leveret.management.definitions_file.entries import BROKER_SECTIONS, SECTIONS, File, vhost_of
from leveret.management.impact.report import LISTED_MAX, Note, note
from leveret.management.json_codec import from_json
from leveret.management.time_slicing import TimeSlicer

# What an export says about itself, and what people write as comments.
_METADATA_KEY = re.compile(
    r"rabbit(mq)?_(version|definition_format)|product_(name|version)|original_\w+|explanation"
    r"|description|metadata|limits|[_$/#].*|comments?"
)
_SIMILARITY_MIN = 0.8


def unknown_sections(text: bytes, *, requires_section: bool, is_strict: bool) -> list[Note]:
    """Return a note for each top-level key that an import ignores.

    With `requires_section`, refuse a file that has such keys and no section. With `is_strict`, also
    refuse one that is empty, or has a key that looks like a misspelt section.
    """
    keys = from_json(text, dict[str, Raw])
    unknown = (key for key in keys if key not in SECTIONS and not _METADATA_KEY.fullmatch(key))
    ignored = [key[:255] for key in islice(unknown, LISTED_MAX)]
    lacks_section = requires_section and not any(section in keys for section in SECTIONS)
    for key in ignored if is_strict or lacks_section else ():
        for likely in get_close_matches(key.lower(), SECTIONS, 1, _SIMILARITY_MIN):
            refusal = precondition_failed(f"'{key}' is no section; did you mean '{likely}'?")
            raise refusal.because("misspelt_section", key=key, likely=likely)
    if lacks_section and (ignored or is_strict):
        raise precondition_failed(
            f"this is no definitions file: it has none of the sections {', '.join(SECTIONS)}"
        ).because("not_definitions")
    return [note("unknown_section", key=key) for key in ignored]


def sections_out_of_scope(content: File) -> Iterator[Note]:
    for section in BROKER_SECTIONS:
        if entries := getattr(content, section):
            yield note("section_out_of_scope", section=section, count=len(entries))


async def sole_vhost(content: File, slicer: TimeSlicer) -> str | None:
    """Return the virtual host that the file comes from, if it says. Refuse a file of several."""
    names = {content.original_vhost_name} if isinstance(content.original_vhost_name, str) else set()
    for section in SECTIONS[len(BROKER_SECTIONS) :]:
        async for raw in slicer.iterate(getattr(content, section) or []):
            if (name := vhost_of(raw)) is not None:
                names.add(name)
    if len(names) > 1:
        listed = ", ".join(sorted(names)[:20])
        raise precondition_failed(
            f"the file is of several vhosts ({listed}), which this would merge into one;"
            " import it into the whole broker"
        ).because("several_vhosts", vhosts=listed)
    return next(iter(names), None)
