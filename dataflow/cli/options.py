"""The options that subcommands share: how to load, frame and compile a model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs
import click

from dataflow.graph.types import Shape


class _Amount(click.types.FloatParamType):
    """Click's own range lets `nan` and `inf` through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not 0 < (number := super().convert(value, param, ctx)) < 1e9:
            self.fail(f"expected a number above 0 and below 1e9, got {value}", param, ctx)
        return number


COUNT, AMOUNT = click.IntRange(min=1), _Amount()


@attrs.frozen
class ModelOptions:
    state: Mapping[str, str] | Literal["auto"]
    settings: Mapping[str, str]
    """The text given to --set, which is read once the type that it must have is known."""
    shapes: Mapping[str, Shape]
    initial: Mapping[str, str] = attrs.Factory(dict)
    weights: Literal["int8", "float16"] | None = None


def pairs(split: Callable[[str], tuple[str, Any]]) -> Callable[..., dict[str, Any]]:
    def collect(_: click.Context, option: click.Option, texts: tuple[str, ...]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for text in texts:
            try:
                name, value = split(text)
            except ValueError:
                raise click.BadParameter(f"expected {option.metavar}, got {text!r}") from None
            if name in found:
                raise click.BadParameter(f"{name!r} is given twice; give it once")
            found[name] = value
        return found

    return collect


def _state_pair(text: str) -> tuple[str, str]:
    """TensorFlow's names end like `h:0`, so a number after a colon stays with its name."""
    names: list[str] = []
    for part in text.split(":"):
        if text.count(":") > 1 and part.isdigit() and names and ":" not in names[-1]:
            names[-1] += f":{part}"
        else:
            names.append(part)
    output, name = names
    return output, name


def _states(context: click.Context, option: click.Option, texts: tuple[str, ...]) -> Any:
    if "auto" in texts and len(texts) > 1:
        raise click.BadParameter("expected auto alone, or else a pair for each state")
    return "auto" if "auto" in texts else pairs(_state_pair)(context, option, texts)


def _setting(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def _shape(text: str) -> tuple[str, Shape]:
    name, sizes = text.rsplit("=", 1)
    shape = tuple(None if n == "?" else int(n) for n in sizes.split(",")) if sizes else ()
    if any(size is not None and size < 0 for size in shape):
        raise ValueError(text)
    return name, shape


_state = click.option(
    "--state",
    multiple=True,
    metavar="OUT:IN|auto",
    callback=_states,
    help="Feed an ONNX output back to an input. `auto` finds the pairs.",
)
_initial = click.option(
    "--initial",
    multiple=True,
    metavar="IN=FILE|VALUE",
    callback=pairs(_setting),
    help="Start a state from a .npy file or a value.  [default: zeros]",
)
_settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    callback=pairs(_setting),
    help="Fix an ONNX input or a graph's parameter, as in sr=16000 or gains=[1,0.5].",
)
_shapes = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="PORT=N,N...",
    callback=pairs(_shape),
    help="Settle the dimensions that the model leaves open, or let one vary with `?`.",
)
_weights = click.option(
    "--weights",
    type=click.Choice(["int8", "float16"]),
    help="Narrow an ONNX model's weights, for speed and memory.  [default: as in the file]",
)
backend = click.option(
    "--backend",
    type=click.Choice(["native", "numpy"]),
    default="native",
    show_default=True,
    help="Run fused machine code, or one NumPy kernel for each node.",
)
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**64 - 1),
    metavar="N",
    help="Seed each stream's random numbers.  [default: 0]",
)
frame = click.option("--frame", type=COUNT, metavar="N", help="Cut samples into frames of N.")
hop = click.option(
    "--hop", type=COUNT, metavar="N", help="Start a frame every N samples.  [default: --frame]"
)
ignored_hop = click.option("--hop", type=COUNT, hidden=True, expose_value=False)
"""For a command that cuts no frames, so that `run`'s options can be pasted."""
ignored_seed = click.option("--seed", type=int, hidden=True, expose_value=False)
"""Likewise, for one that starts no stream of its own. A recording holds its seed."""


def check_hop(frame: int | None, hop: int | None) -> None:
    if frame is not None and hop is not None and hop > frame:
        raise click.UsageError(f"--hop must be at most --frame, {frame}, got {hop}")


def model(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of `ModelOptions`, and pass them to the command as `model_options`."""

    @functools.wraps(command)
    def bundled(**given: Any) -> None:
        fields = {name: given.pop(name) for name in attrs.fields_dict(ModelOptions)}
        command(model_options=ModelOptions(**fields), **given)

    return _state(_initial(_settings(_shapes(_weights(bundled)))))
