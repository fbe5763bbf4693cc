"""Loads the broker's settings, which every command finds in the same way as `serve`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from leveret.cli.errors import CommandError, ExitStatus
from leveret.server.variables import VariableError, read_variable

if TYPE_CHECKING:
    from leveret.server.settings import Settings


def config_path(config: Path | str | None) -> Path | None:
    file = config or os.environ.get("LEVERET_CONFIG")
    return Path(file) if file else None


def find_settings(config: Path | str | None, options: dict[str, str | None]) -> "Settings":
    # This import is slow, and a command that is given a URL never needs it.
    from leveret.server.settings import SettingError, load_settings

    try:
        return load_settings(config_path(config), os.environ, options)
    except SettingError as error:
        raise CommandError(str(error), ExitStatus.BAD_CONFIG) from None


def read_secret_variable(name: str) -> str | None:
    """Read the environment variable `name`, or the file that `<name>_FILE` names."""
    try:
        return read_variable(os.environ, name)
    except VariableError as error:
        raise CommandError(str(error), ExitStatus.BAD_CONFIG) from None


def default_amqp_url() -> str:
    return read_secret_variable("LEVERET_AMQP_URL") or "amqp://127.0.0.1/"
