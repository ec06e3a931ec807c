"""The `dataflow` command."""

from dataflow.cli.app import main

__all__ = ["main"]
