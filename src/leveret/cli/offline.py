"""`leveret rebuild-etcd` and `leave-cluster`, which work on a stopped node's data directory."""

from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from leveret.cli.confirming import require_yes
from leveret.cli.errors import CommandError
from leveret.cli.options import config_option, data_dir_option
from leveret.cli.settings import find_settings
from leveret.cli.text import printable

if TYPE_CHECKING:
    from leveret.server.offline.stopped_node import Confirm
    from leveret.server.settings import Settings

_yes_option = click.option("--yes", is_flag=True, help="Do not ask first.")


@click.command("rebuild-etcd")
@data_dir_option
@click.option("--cluster-seeds", metavar="HOST:PORT,...", help="If `serve` is given this option.")
@click.option("--etcd", metavar="URL,...", help="Likewise.")
@config_option
@click.option("--to-builtin", is_flag=True, help="Move from an etcd of your own to the built-in.")
@_yes_option
def rebuild_etcd(config: Path | None, to_builtin: bool, yes: bool, **options: str | None) -> None:
    """Rebuild a cluster's lost etcd from the nodes' data.

    Run it once, on any stopped node and with that node's settings. Then start that node, and
    restart the others. It refuses while the cluster's etcd has a quorum.
    """
    from leveret.server.offline.rebuild_etcd import order_rebuild

    command = partial(order_rebuild, is_moving=to_builtin)
    _run(command, find_settings(config, options), "rebuild etcd from", is_confirmed=yes)


@click.command("leave-cluster")
@data_dir_option
@config_option
@_yes_option
def leave_cluster(config: Path | None, yes: bool, **options: str | None) -> None:
    """Make a stopped node a single broker, with its messages.

    It keeps the node's own queues and its replicas. The queues of other nodes come empty.
    """
    from leveret.server.offline.leave_cluster import make_single_broker

    _run(make_single_broker, find_settings(config, options), "convert", is_confirmed=yes)


def describe_error(error: Exception, path: Path) -> str:
    """Return the cause of an error in the data directory `path`, without repeating that path."""
    if not isinstance(error, OSError) or error.strerror is None:
        return str(error)
    if error.filename in (None, str(path)):
        return error.strerror
    return f"{error.filename}: {error.strerror}"


def _run(
    command: Callable[["Settings", "Confirm"], Coroutine[Any, Any, list[str]]],
    settings: "Settings",
    verb: str,
    *,
    is_confirmed: bool,
) -> None:
    import asyncio

    from leveret.cluster.errors import ClusterError
    from leveret.storage.errors import DamageError, StorageError

    def confirm(lines: list[str], question: str) -> None:
        _print(lines)
        if not is_confirmed:
            require_yes(question)

    path = settings.data_path()
    try:
        _print(asyncio.run(command(settings, confirm)))
    except (ClusterError, OSError, StorageError) as error:
        advice = "; see 'leveret check --repair'" if isinstance(error, DamageError) else ""
        raise CommandError(
            f"cannot {verb} the data directory {path}: {describe_error(error, path)}{advice}"
        ) from None


def _print(lines: list[str]) -> None:
    for line in lines:
        click.echo(printable(line))
