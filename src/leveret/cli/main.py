"""The `leveret` command and its subcommands."""

import os
from pathlib import Path

import click

from leveret.server import process
from leveret.server.build import version_line
from leveret.server.node import StartError
from leveret.server.settings import SettingError, Settings, load_settings
from leveret.storage.errors import StorageError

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
@config_option
def serve(config: Path | None, **options: str | None) -> None:
    """Run the broker until SIGTERM or SIGINT.

    Every setting is also a variable, such as LEVERET_AMQP_PORT. An option beats a variable, and a
    variable beats the file.
    """
    try:
        process.serve(settings_from(config, options))
    except (StartError, StorageError) as error:
        raise click.ClickException(str(error)) from None
