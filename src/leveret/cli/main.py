"""The `leveret` command and its subcommands."""

import os
from pathlib import Path

import click

from leveret.server import process
from leveret.server.build import version_line
from leveret.server.errors import StartError
from leveret.server.settings import SettingError, Settings, load_settings
from leveret.storage.errors import StorageError

DAMAGED_STATUS = 3  # 1 is for an error and 2 for wrong usage.

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    envvar="LEVERET_CONFIG",
    help="A TOML file of settings.",
)
data_dir_option = click.option(
    "--data-dir", metavar="PATH", help="Where messages are kept.  [default: a state directory]"
)


def settings_from(config: Path | None, options: dict[str, str | None]) -> Settings:
    try:
        return load_settings(config, os.environ, options)
    except SettingError as error:
        raise click.ClickException(str(error)) from None


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(version_line(), message="%(version)s")
def main() -> None:
    """Leveret, a message broker that replaces RabbitMQ."""


@main.command()
@data_dir_option
@click.option("--bind", metavar="ADDRESS", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--amqp-port", metavar="PORT", help="0 takes a free port.  [default: 5672]")
@click.option("--http-port", metavar="PORT", help="Of the HTTP API.  [default: 15672]")
@click.option("--definitions", metavar="FILE", help="A definitions file to import at start.")
@config_option
def serve(config: Path | None, **options: str | None) -> None:
    """Run the broker until SIGTERM or SIGINT.

    Every setting is also a variable, such as LEVERET_AMQP_PORT. An option beats a variable, and a
    variable beats the file.
    """
    try:
        process.serve(settings_from(config, options))
    except (SettingError, StartError, StorageError) as error:
        raise click.ClickException(str(error)) from None


@main.command()
@data_dir_option
@config_option
@click.option("--repair", is_flag=True, help="Keep all that is readable, and set the rest aside.")
def check(config: Path | None, data_dir: str | None, repair: bool) -> None:
    """Verify the data directory of a stopped broker.

    Without --repair it changes nothing. The status is 0 if the directory is sound or has been
    repaired, 3 if it is damaged, and 1 if it could not be checked.
    """
    from leveret.repair import operations  # Here, so that `serve` starts without it.

    path = settings_from(config, {"data_dir": data_dir}).data_path()
    try:
        outcome = operations.repair(path) if repair else operations.check(path)
    except (OSError, StorageError) as error:
        verb = "repair" if repair else "check"
        raise click.ClickException(
            f"cannot {verb} the data directory {path}: {_problem(error, path)}"
        ) from None
    click.echo(outcome.text)
    if not outcome.is_sound:
        raise SystemExit(DAMAGED_STATUS)


def _problem(error: Exception, path: Path) -> str:
    if not isinstance(error, OSError) or error.strerror is None:
        return str(error)
    if error.filename in (None, str(path)):
        return error.strerror
    return f"{error.filename}: {error.strerror}"
