"""Writes the log to standard error, as text or as one JSON object per line."""

import json
import logging
from datetime import UTC, datetime

import msgspec

from leveret.server.settings import Settings


class JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if isinstance(event := getattr(record, "event", None), msgspec.Struct):
            line["event"] = msgspec.json.decode(msgspec.json.encode(event))
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def set_up(settings: Settings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(JsonFormatter())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    # Only our own lines go lower: a library's debug output may quote a request and its secrets.
    logging.getLogger("leveret").setLevel(settings.log_level.upper())
