"""Runs `leveretctl` as `python -m leveret.cli.ctl`."""

from leveret.cli.ctl.main import main

main()
