"""Options that several subcommands of `leveret` share."""

from pathlib import Path

import click

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    help="A TOML file of settings.  [default: $LEVERET_CONFIG]",
)
data_dir_option = click.option(
    "--data-dir", metavar="PATH", help="Where messages are kept.  [default: a state directory]"
)
ca_file_option = click.option(
    "--ca-file", metavar="FILE", help="The authorities to trust for TLS.  [default: the system's]"
)
