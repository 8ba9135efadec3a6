"""The `tsfast` command, with one module per command group."""

from tsfast.cli.main import main

__all__ = ["main"]
