"""Writes Prometheus's text format.

Client libraries build a whole family before they send any of it, which for 100,000 queues would
stall the event loop.
"""

from collections.abc import Mapping


def labels(**values: str) -> str:
    return "{" + ",".join([f'{name}="{_escaped(text)}"' for name, text in values.items()]) + "}"


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def lines(name: str, samples: Mapping[str, float]) -> bytes:
    text = "".join([f"{name}{labelled} {value}\n" for labelled, value in samples.items()])
    return text.encode(errors="replace")


def family(name: str, description: str, samples: Mapping[str, float]) -> bytes:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP {name} {description}\n# TYPE {name} {kind}\n".encode() + lines(name, samples)
