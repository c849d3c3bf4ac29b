"""The `elm` command."""

from elm.cli.app import main

__all__ = ["main"]
