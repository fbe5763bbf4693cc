"""Writes the log to standard error, as text or as one JSON object per line."""

import contextlib
import json
import logging
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from leveret.server.settings import Settings

# RabbitMQ's names. Nothing is logged at those that Python lacks.
_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "notice": logging.INFO + 5,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "alert": logging.CRITICAL + 10,
    "emergency": logging.CRITICAL + 20,
    "none": logging.CRITICAL + 30,
}

_logger = logging.getLogger("leveret")
_handler = logging.StreamHandler()  # An embedded broker does not install it.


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
    set_format(settings.log_format)
    logging.basicConfig(level=logging.WARNING, handlers=[_handler])
    _set_level(_LEVELS[settings.log_level])


def set_format(name: str) -> None:
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    _handler.setFormatter(JsonFormatter() if name == "json" else text)


def level() -> str:
    """Return the name of the lowest level that is logged."""
    number = _logger.getEffectiveLevel()
    return next((name for name, least in _LEVELS.items() if least >= number), "none")


@contextlib.contextmanager
def changing_level(name: str) -> Iterator[None]:
    """Change the level. The block logs at the lower of the two, so that it can tell of that."""
    _set_level(min(_LEVELS[name], _logger.getEffectiveLevel()))
    try:
        yield
    finally:
        _set_level(_LEVELS[name])


def _set_level(number: int) -> None:
    # Only our own lines go lower: a library's debug output may quote a request and its secrets.
    _logger.setLevel(number)
    _handler.setLevel(number if number > logging.ERROR else logging.NOTSET)
