"""The broker's settings, which every command finds as `serve` does."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from leveret.cli.errors import CommandError, ExitStatus
from leveret.server.variables import VariableError, read_variable

if TYPE_CHECKING:
    from leveret.server.settings import Settings


def find_settings(config: Path | str | None, options: dict[str, str | None]) -> "Settings":
    from leveret.server.settings import SettingError, load_settings  # A URL needs none of this.

    file = config or os.environ.get("LEVERET_CONFIG")
    try:
        return load_settings(Path(file) if file else None, os.environ, options)
    except SettingError as error:
        raise CommandError(str(error), ExitStatus.BAD_CONFIG) from None


def read_secret_variable(name: str) -> str | None:
    """A variable that may hold a secret, from the environment or from the file of `NAME_FILE`."""
    try:
        return read_variable(os.environ, name)
    except VariableError as error:
        raise CommandError(str(error), ExitStatus.BAD_CONFIG) from None


def default_amqp_url() -> str:
    return read_secret_variable("LEVERET_AMQP_URL") or "amqp://127.0.0.1/"
