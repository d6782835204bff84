"""Runs the command as `python -m nodekin_cli`."""

from nodekin_cli.main import main

main()
