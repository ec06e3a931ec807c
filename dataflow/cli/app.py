"""The entry point: it finds the subcommand, and turns whatever goes wrong into one message."""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Sequence

import click

from dataflow.cli.messages import say, warnings_to
from dataflow.errors import DataflowError
from dataflow.version import VERSION

# Each is the `command` of the module with its name, which is imported only when it is used.
_SUBCOMMANDS = {
    "run": "Run a model on audio, array or table files.",
    "show": "Describe or draw a model.",
    "replay": "Describe a recording, or replay it against a model.",
    "serve": "Serve models over WebSocket and the KServe protocol.",
    "bench": "Time a model on this machine.",
}

_FAILED, _INTERRUPTED, _PIPE_CLOSED = 1, 130, 141


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUBCOMMANDS:
            return None
        command: click.Command = importlib.import_module(f"dataflow.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUBCOMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION)
def _dataflow() -> None:
    """Run stateful streaming models as dataflow graphs."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for text that the locale lacks
    with warnings_to(say):
        try:
            words = sys.argv[1:] if arguments is None else arguments
            with _dataflow.make_context("dataflow", list(words)) as context:
                _dataflow.invoke(context)
            sys.stdout.flush()
        except BaseException as error:
            return _report(error)
    return 0


def _report(error: BaseException) -> int:
    match error:
        case click.exceptions.Exit():
            return error.exit_code
        case click.exceptions.NoArgsIsHelpError():
            error.show()
            return error.exit_code
        case click.UsageError():
            command = error.ctx.command_path if error.ctx else "dataflow"
            say(f"error: {error.format_message()} (see `{command} --help`)")
            return error.exit_code
        case BaseExceptionGroup():
            return _report((error.subgroup(KeyboardInterrupt) or error).exceptions[0])
        case KeyboardInterrupt():
            say("interrupted")
            return _INTERRUPTED
        case BrokenPipeError():
            _discard_output()
            return _PIPE_CLOSED
        case MemoryError():
            say("error: out of memory; check the sizes and shapes given, or split the input")
            return _FAILED
        case DataflowError() | OSError():
            say(f"error: {error}")
            return _FAILED
    raise error


def _discard_output() -> None:
    """Python flushes standard output as it exits, and would complain of the pipe again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
