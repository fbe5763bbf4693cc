"""Asks the operator before something that cannot be undone."""

import sys

from leveret.cli.errors import CommandError, ExitStatus
from leveret.cli.text import printable


def require_yes(question: str) -> None:
    """Ask on standard error, and raise unless standard input answers yes."""
    print(printable(question), "[yes/no] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty() or not answer:
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise CommandError("nothing was changed; answer 'yes', or give --yes", ExitStatus.USAGE)
