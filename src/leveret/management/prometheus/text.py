"""Writes Prometheus's text format.

Client libraries build a whole family before they send any of it, which for 100,000 queues would
stall the event loop.
"""

from collections.abc import Mapping

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def labels(**values: str) -> str:
    return "{" + ",".join([f'{name}="{_escaped(text)}"' for name, text in values.items()]) + "}"


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def lines(name: str, samples: Mapping[str, float | None]) -> bytes:
    """Write a line for each value, by its labels. One that is None is unknown, and left out."""
    known = [f"{name}{key} {value}\n" for key, value in samples.items() if value is not None]
    return "".join(known).encode(errors="replace")


def header(name: str, description: str, kind: str) -> bytes:
    return f"# HELP {name} {description}\n# TYPE {name} {kind}\n".encode()


def family(name: str, description: str, samples: Mapping[str, float | None]) -> bytes:
    kind = "counter" if name.endswith("_total") else "gauge"
    return header(name, description, kind) + lines(name, samples)
