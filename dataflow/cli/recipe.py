"""All that decides a file's result, as plain data, and the options of `run` that give it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import attrs
import click

from dataflow.cli import options
from dataflow.errors import choices
from dataflow.files.raw import RawFormat
from dataflow.files.table import TableOptions
from dataflow.files.write import WRITERS
from dataflow.signal.pcm import WIDTHS

EACH = "each"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@attrs.frozen
class AudioOptions:
    frame: int | None = None
    hop: int | None = None
    rate: int | None = None
    mono: bool = False
    channel: int | str | None = None
    """A number from 1, or `EACH`."""
    raw: RawFormat | None = None
    track: int | None = None


@attrs.frozen
class Recipe:
    model_name: str
    model_options: options.ModelOptions
    audio: AudioOptions = AudioOptions()
    table: TableOptions = attrs.Factory(TableOptions)
    backend: str = "native"
    seed: int | None = None
    scheduler: str = "actors"
    format: str | None = None
    """None prints the tokens."""
    encoding: str | None = None
    only: tuple[str, ...] = ()

    @classmethod
    def from_options(cls, **given: Any) -> Recipe:
        audio = AudioOptions(**{name: given.pop(name) for name in attrs.fields_dict(AudioOptions)})
        table = TableOptions(**{name: given.pop(name) for name in attrs.fields_dict(TableOptions)})
        if audio.hop is not None and audio.frame is None:
            raise click.UsageError("--hop needs --frame")
        options.check_hop(audio.frame, audio.hop)
        if audio.mono and audio.channel is not None:
            raise click.UsageError("give --mono or --channel, not both")
        if table.decimal is not None and table.decimal == table.delimiter:
            raise click.UsageError("--decimal and --delimiter must differ")
        return cls(audio=audio, table=table, **given)


def _parsed(parse: Callable[[str], Any]) -> Callable[..., Any]:
    def callback(_: click.Context, option: click.Option, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except ValueError:
            counting = ", with numbers from 1" if re.search(r"\b0\b", text or "") else ""
            raise click.BadParameter(f"expected {option.metavar}{counting}, got {text!r}") from None

    return callback


def _from_one(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _lines(text: str) -> tuple[tuple[int, int], ...]:
    stretches = [list(map(_from_one, part.split("-", 1))) for part in text.split(",")]
    return tuple((min(stretch), max(stretch)) for stretch in stretches)


def _raw_format(text: str) -> RawFormat:
    encoding, rate, channels = text.lower().split(":")
    if encoding not in WIDTHS:
        raise click.BadParameter(f"there is no encoding {encoding!r}; {choices(encoding, WIDTHS)}")
    return RawFormat(encoding, _from_one(rate), _from_one(channels))


def _delimiter(text: str) -> str:
    character = _DELIMITER_NAMES.get(text, text)
    if len(character) != 1 or character in '"\r\n':
        raise ValueError(text)
    return character


def _port_columns(text: str) -> tuple[str, str]:
    port, _, columns = text.rpartition("=")
    if not columns.strip():
        raise ValueError(text)
    return port, columns


_OPTIONS = (
    options.model,
    options.frame,
    options.hop,
    click.option("--rate", type=options.COUNT, metavar="HZ", help="Resample audio to this rate."),
    click.option("--mono", is_flag=True, help="Mix the channels of audio."),
    click.option(
        "--channel",
        metavar="N|each",
        callback=_parsed(lambda text: EACH if text.lower() == EACH else _from_one(text)),
        help="Take one channel, counted from 1, or run a stream for each.",
    ),
    click.option(
        "--track",
        type=options.COUNT,
        metavar="N",
        help="Take this audio track, counted from 1, of a file that has several.",
    ),
    click.option(
        "--raw",
        metavar="ENCODING:RATE:CHANNELS",
        callback=_parsed(_raw_format),
        help="Read PCM with no header, as in s16le:16000:1 or mulaw:8000:1.",
    ),
    click.option(
        "--columns",
        multiple=True,
        metavar="[NAME=]COLUMNS",
        callback=options.pairs(_port_columns),
        help="Pick an input's columns by name, number from 1 or range, as in x,y or 2-61.",
    ),
    click.option(
        "--keep", multiple=True, metavar="COLUMNS", help="Copy columns to the output as text."
    ),
    click.option("--group-by", metavar="COLUMN", help="Run a stream for each value of a column."),
    click.option(
        "--missing",
        type=click.Choice(["hold", "zero"]),
        help="Fill a table's gaps with the value above, or with 0.  [default: refuse them]",
    ),
    click.option(
        "--totals",
        type=click.Choice(["skip", "data"]),
        help="Leave out a table's rows named Total, Sum or Mean, or run them.  [default: refuse]",
    ),
    click.option(
        "--skip",
        metavar="LINES",
        callback=lambda *given: _parsed(_lines)(*given) or (),
        help="Leave out these lines of a table, such as a row of units: 2, or 2-4,90.",
    ),
    click.option(
        "--header",
        metavar="LINE|none",
        callback=_parsed(lambda text: 0 if text.lower() == "none" else _from_one(text)),
        help="The line of a CSV's header.  [default: find it]",
    ),
    click.option(
        "--delimiter",
        metavar="CHARACTER|tab|space",
        callback=_parsed(_delimiter),
        help="What parts a CSV's cells.  [default: find it]",
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="A CSV's decimal mark.  [default: find it]"
    ),
    options.backend,
    options.seed,
    click.option(
        "--scheduler",
        type=click.Choice(["actors", "static"]),
        default="actors",
        show_default=True,
        help="Fire nodes as their data arrives, or in a fixed order.",
    ),
    click.option(
        "--format",
        type=click.Choice(list(WRITERS), case_sensitive=False),
        help="The type of file for -o DIR (npz by default) or standard output.",
    ),
    click.option(
        "--encoding",
        type=click.Choice(list(WIDTHS), case_sensitive=False),
        metavar="ENCODING",
        help="How to store audio.  [default: f32le in a WAV; when raw, as --raw or else s16le]",
    ),
    click.option("--only", multiple=True, metavar="OUTPUT", help="Write only the outputs named."),
)


def recipe_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `Recipe.from_options` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
