"""`dataflow serve`: compile the models, and serve them until a signal."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import click

import dataflow as df
from dataflow.cli import options
from dataflow.cli.models import open_model
from dataflow.errors import InputError, UsageError

if TYPE_CHECKING:
    from dataflow.server import Model

_Function = TypeVar("_Function", bound=Callable[..., None])

_TOKEN_VARIABLE = "DATAFLOW_TOKEN"
_MIB = 1 << 20
_FOLDER = click.Path(file_okay=False, path_type=Path)


@attrs.frozen
class _ModelArgument:
    """One MODEL of the command line, and the options that follow it."""

    argument: str
    model_options: options.ModelOptions
    frame: int | None
    hop: int | None
    rate: int | None
    backend: str
    seed: int | None

    @property
    def name_and_model(self) -> tuple[str, str]:
        name, equals, model = self.argument.partition("=")
        if equals and os.sep not in name and not os.path.exists(self.argument):
            return name, model
        file = self.argument.rpartition(":")[0]
        return Path(file if file.endswith(".py") else self.argument).stem, self.argument


@click.command("serve", add_help_option=False)
@click.argument("argument")
@options.model
@options.frame
@options.hop
@click.option(
    "--rate",
    type=options.COUNT,
    metavar="HZ",
    help="Resample clients' PCM to this rate.  [default: the model's]",
)
@options.backend
@options.seed
@click.pass_context
def _entry(context: click.Context, /, **given: Any) -> None:
    context.obj.append(_ModelArgument(**given))


class _Serve(click.Command):
    """Click has no options that belong to an argument, so each model's are parsed apart."""

    model_params = tuple(each for each in _entry.params if isinstance(each, click.Option))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own, groups = self._split(ctx, args)
        rest = super().parse_args(ctx, own)
        if not groups:
            raise click.UsageError("Missing argument 'MODEL'.", ctx)
        entries = ctx.params["entries"] = []
        for group in groups:
            with _entry.make_context("serve", group, ctx.parent, obj=entries) as context:
                _entry.invoke(context)
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "[NAME=]MODEL [MODEL OPTIONS]..."]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Model options, each for the model before it"):
            records = (each.get_help_record(ctx) for each in self.model_params)
            formatter.write_dl([record for record in records if record])
        super().format_options(ctx, formatter)

    def _split(self, ctx: click.Context, args: list[str]) -> tuple[list[str], list[list[str]]]:
        of_model = {flag for each in self.model_params for flag in each.opts}
        valued = [p for p in self.params if isinstance(p, click.Option) and not p.is_flag]
        takes_value = of_model.union(*(each.opts for each in valued))
        own: list[str] = []
        groups: list[list[str]] = []
        words = iter(args)
        for word in words:
            flag = word.partition("=")[0]
            if not word.startswith("-"):
                groups.append([word])
            elif flag in of_model and not groups:
                raise click.UsageError(f"{flag} is for the model before it; put MODEL first", ctx)
            else:
                value = _next_of(words) if word in takes_value else []
                (groups[-1] if flag in of_model else own).extend([word, *value])
        return own, groups


def _next_of(words: Iterator[str]) -> list[str]:
    return [] if (word := next(words, None)) is None else [word]


def _number(
    flag: str, kind: Any, unit: str, default: float, meaning: str
) -> Callable[[_Function], _Function]:
    help_ = f"{meaning}  [default: {default}]"
    return click.option(flag, type=kind, metavar=unit, default=default, help=help_)


@click.command("serve", cls=_Serve)
@click.option(
    "--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Listen here."
)
@_number("--port", click.IntRange(0, 65535), "N", 8000, "The port, or 0 for any that is free.")
@click.option("--no-token", is_flag=True, help="Listen beyond loopback with no token.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Answer to this host name too.")
@click.option("--allow-origin", multiple=True, metavar="URL", help="Let this site's pages connect.")
@_number("--threads", options.COUNT, "N", 1, "Share the models' work among this many threads.")
@_number("--max-streams", options.COUNT, "N", 1000, "Refuse streams beyond this many.")
@_number(
    "--max-message", options.AMOUNT, "MIB", 4, "The largest message or body, also decompressed."
)
@_number("--idle", options.AMOUNT, "SECONDS", 60, "Close a stream that is idle for this long.")
@_number(
    "--drain", options.AMOUNT, "SECONDS", 20, "How long open streams may go on after a signal."
)
@click.option("--record", type=_FOLDER, metavar="DIR", help="Record every stream.")
@click.option(
    "--record-failures", type=_FOLDER, metavar="DIR", help="Keep the last 30 s of failed streams."
)
@_number("--max-recorded", options.AMOUNT, "MIB", 1000, "Delete the oldest recordings beyond this.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    show_default=True,
    help="The least that is logged, as JSON lines on standard error.",
)
def command(
    entries: Sequence[_ModelArgument], host: str, port: int, no_token: bool, **given: Any
) -> None:
    """Serve models over WebSocket and the KServe v2 HTTP protocol, with a page at /.

    MODEL is as for `dataflow run`. Its name is its file's stem, unless given as NAME=MODEL.

    If DATAFLOW_TOKEN is set, clients must send it as a bearer token.

    \b
    dataflow serve silero_vad.onnx --frame 576 --hop 512 --rate 16000 \\
        --state auto --set sr=16000
    dataflow serve vad=vad.py:graph clean=denoise.py:graph --record-failures failed/
    """
    server, running, logs = (
        _import(f"dataflow.server{part}") for part in ("", ".running", ".logs")
    )
    token = os.environ.get(_TOKEN_VARIABLE)
    if token == "":
        raise InputError(f"{_TOKEN_VARIABLE} is empty; give it a long random value, or unset it")
    if token is not None and no_token:
        raise InputError(f"--no-token is given, but {_TOKEN_VARIABLE} is set; drop one of them")
    limits = server.Limits(
        streams=given["max_streams"],
        message_bytes=max(1, round(given["max_message"] * _MIB)),
        idle_seconds=given["idle"],
        drain_seconds=given["drain"],
        threads=given["threads"],
        recording_bytes=max(1, round(given["max_recorded"] * _MIB)),
    )
    named = _by_name(entries)
    with running.reserve_port(host, port, may_be_wide=no_token or token is not None) as listener:
        application = server.Application(
            {name: _compile(name, entry, server.Model) for name, entry in named.items()},
            token=token,
            allowed_hosts=given["allow_host"],
            allowed_origins=given["allow_origin"],
            limits=limits,
            record=given["record"],
            record_failures=given["record_failures"],
        )
        with logs.json_logs(given["log_level"]):
            running.serve(application, listener, limits, lambda url: _announce(named, url))


def _import(module: str) -> Any:
    """Only now, so that `--help` works without the extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"serving needs {error.name}; run `pip install 'trio-dataflow[serve]'`"
        ) from None


def _announce(named: dict[str, _ModelArgument], url: str) -> None:
    click.echo(f"Serving {', '.join(named)} at {url}")


def _by_name(entries: Sequence[_ModelArgument]) -> dict[str, _ModelArgument]:
    named: dict[str, _ModelArgument] = {}
    for entry in entries:
        name, _ = entry.name_and_model
        if name in named:
            raise InputError(f"two models are named {name!r}; give one another with NAME=MODEL")
        named[name] = entry
    return named


def _compile(name: str, entry: _ModelArgument, make: type[Model]) -> Model:
    model = open_model(entry.name_and_model[1], entry.model_options)
    graph = model.graph(None if entry.frame else model.open_shapes(), frame=entry.frame)
    try:
        return make(
            df.compile(graph, entry.backend),
            frame=entry.frame,
            hop=entry.hop,
            rate=entry.rate,
            parameters=model.parameters,
            seed=entry.seed,
            constants=model.constants,
        )
    except UsageError as error:
        raise UsageError(f"model {name!r}: {error}") from None
